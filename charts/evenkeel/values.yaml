image:
  # Task pods copy the shim from this image too, so every node must be able to pull it.
  repository: localhost/evenkeel
  # The chart's appVersion if empty.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# One leads, and the others stand by.
replicas: 2

placement:
  # The resources to balance, such as nvidia.com/gpu, and their weights. 0 leaves one out.
  weights:
    cpu: 1
    memory: 1
  # Nodes are filled beyond this share of a resource only when all are.
  headroom: 0.8
  # Binds a backlog of plain pods without asking kube-scheduler about each. They land on the same nodes either way.
  directBinding: true

standbys:
  # Creates a standby even if no node has capacity for it, so that the cluster autoscaler or Karpenter adds one.
  scaleUp: false

rebalance:
  # Moves Evenkeel's own pods when the load is uneven or a node is lost.
  enabled: true
  # Only writes an event on each pod that would be moved.
  dryRun: false
  # The node labels that group nodes, widest first.
  levels: [topology.kubernetes.io/region, topology.kubernetes.io/zone]
  # Rebalancing starts when the cluster's balance falls below this,
  leastBalance: 0.95
  # or a node, zone or region is further than this share from its group's mean,
  band: 0.1
  # provided that some node there has this share of a resource requested.
  busy: 0.5
  # Younger pods stay.
  leastAgeSeconds: 45
  # Pods that run to completion do not count as load until they are this old.
  batchAgeSeconds: 600
  # An imbalance must last this long before it moves a pod,
  imbalanceSeconds: 60
  # and a workload then stays for this long. Neither holds back a move to a node that has just become available.
  cooldownSeconds: 600
  # The API server's --default-unreachable-toleration-seconds. Pods with any other value stay on a dead node.
  defaultTolerationSeconds: 300
  # The most moves for balance that are under way at once.
  movesInFlight: 10

server:
  # A tracing filter, such as "evenkeel=debug".
  logLevel: warn,kube=off,evenkeel=info
  resources:
    requests: {cpu: 100m, memory: 128Mi}

kubeScheduler:
  image:
    repository: registry.k8s.io/kube-scheduler
    # The cluster's own version if empty. `helm template` needs this or --kube-version.
    tag: ""
    pullPolicy: IfNotPresent
  resources:
    requests: {cpu: 100m, memory: 128Mi}

# Both need the Prometheus Operator's CRDs.
monitoring:
  serviceMonitor: false
  alerts: false
  # Whatever your Prometheus selects them by.
  labels: {}

# An existing PriorityClass for Evenkeel's own pods. If empty, the chart makes one above all ordinary workloads.
priorityClassName: ""
podAnnotations: {}
podSecurityContext:
  runAsNonRoot: true
  # Set both to null where the cluster assigns them, as OpenShift does.
  runAsUser: 65532
  runAsGroup: 65532
  seccompProfile: {type: RuntimeDefault}
# Where nodes differ in architecture, add the image's as kubernetes.io/arch.
nodeSelector:
  kubernetes.io/os: linux
tolerations: []
