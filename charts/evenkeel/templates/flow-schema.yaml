# Without this, Lease renewals queue behind Evenkeel's own binds and pod writes when the API server is overloaded.
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: FlowSchema
metadata:
  name: {{ include "evenkeel.name" . }}-leader-election
  labels:
    {{- include "evenkeel.labels" . | nindent 4 }}
spec:
  priorityLevelConfiguration: {name: leader-election}
  # That of the built-in schema for the leader elections of workloads in kube-system.
  matchingPrecedence: 200
  distinguisherMethod: {type: ByUser}
  rules:
    - subjects:
        - kind: ServiceAccount
          serviceAccount: {name: {{ include "evenkeel.name" . }}, namespace: {{ .Release.Namespace | quote }}}
      resourceRules:
        - apiGroups: [coordination.k8s.io]
          resources: [leases]
          verbs: [get, create, update]
          namespaces: [{{ .Release.Namespace | quote }}]
