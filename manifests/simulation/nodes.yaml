# A cluster for `kubectl evenkeel simulate`, not for `kubectl apply`: two zones of two nodes, one of them fast.
apiVersion: v1
kind: List
items:
  - apiVersion: v1
    kind: Node
    metadata: {name: a1, labels: {topology.kubernetes.io/zone: a}}
    status: {allocatable: {cpu: 1, memory: 2Gi, pods: 110}}
  - apiVersion: v1
    kind: Node
    metadata: {name: a2, labels: {topology.kubernetes.io/zone: a}}
    status: {allocatable: {cpu: 1, memory: 2Gi, pods: 110}}
  - apiVersion: v1
    kind: Node
    metadata: {name: b1, labels: {topology.kubernetes.io/zone: b, evenkeel.dev/speed: "2"}}
    status: {allocatable: {cpu: 1, memory: 2Gi, pods: 110}}
  - apiVersion: v1
    kind: Node
    metadata: {name: b2, labels: {topology.kubernetes.io/zone: b}}
    status: {allocatable: {cpu: 1, memory: 2Gi, pods: 110}}
