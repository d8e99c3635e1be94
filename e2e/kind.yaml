kind: Cluster
apiVersion: kind.x-k8s.io/v1alpha4
nodes:
  - role: control-plane
  - &zone-a
    role: worker
    labels: {topology.kubernetes.io/zone: a}
    # Test tasks log their own activity here, where it can be read even after their node is killed.
    extraMounts: &ticks [{hostPath: target/ticks, containerPath: /ticks}]
  - *zone-a
  - &zone-b
    role: worker
    labels: {topology.kubernetes.io/zone: b}
    extraMounts: *ticks
  - *zone-b
