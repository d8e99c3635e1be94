apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "evenkeel.metadata" . | nindent 2 }}
data:
  kube-scheduler.yaml: |
    apiVersion: kubescheduler.config.k8s.io/v1
    kind: KubeSchedulerConfiguration
    clientConnection: {qps: 1000, burst: 2000}
    # Short enough that a task fails over within 30 s when the leader dies with it.
    leaderElection:
      leaderElect: true
      resourceNamespace: {{ .Release.Namespace | quote }}
      resourceName: {{ include "evenkeel.name" . }}
      leaseDuration: 10s
      renewDeadline: 7s
      retryPeriod: 1s
    podMaxBackoffSeconds: 5
    # The best node can be any of them.
    percentageOfNodesToScore: 100
    profiles:
      - schedulerName: evenkeel
        plugins:
          preScore:
            disabled: [{name: NodeResourcesFit}, {name: NodeResourcesBalancedAllocation}]
          score:
            disabled: [{name: NodeResourcesFit}, {name: NodeResourcesBalancedAllocation}, {name: ImageLocality}]
            # The stock weights times 100,000. The extender gives 10 points for each place in its ranking, so one
            # point of a preference outweighs the whole ranking of 20,000 nodes.
            enabled:
              - {name: TaintToleration, weight: 300000}
              - {name: NodeAffinity, weight: 200000}
              - {name: PodTopologySpread, weight: 200000}
              - {name: InterPodAffinity, weight: 200000}
    extenders:
      - urlPrefix: http://127.0.0.1:8888
        filterVerb: filter
        prioritizeVerb: prioritize
        preemptVerb: preempt
        bindVerb: bind
        weight: 1
        nodeCacheCapable: true
        httpTimeout: 30s
