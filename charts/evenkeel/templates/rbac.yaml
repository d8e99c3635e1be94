{{- $name := include "evenkeel.name" . }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "evenkeel.metadata" . | nindent 2 }}
---
# What the server needs. Its kube-scheduler has the built-in roles bound below.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
  labels:
    {{- include "evenkeel.labels" . | nindent 4 }}
rules:
  # Jobs are deleted when their time to live is over.
  - {apiGroups: [evenkeel.dev], resources: [faulttolerantjobs], verbs: [get, list, watch, delete]}
  - {apiGroups: [evenkeel.dev], resources: [faulttolerantjobs/status], verbs: [update]}
  # To set blockOwnerDeletion on task pods.
  - {apiGroups: [evenkeel.dev], resources: [faulttolerantjobs/finalizers], verbs: [update]}
  - {apiGroups: [""], resources: [pods], verbs: [list, watch, create, patch, delete]}
  # To open a promoted standby's readiness gate, and to set a primary's start time.
  - {apiGroups: [""], resources: [pods/status], verbs: [patch]}
  - {apiGroups: [""], resources: [pods/binding, pods/eviction], verbs: [create]}
  - {apiGroups: [""], resources: [nodes, services], verbs: [list, watch]}
  # To tell whether a standby could mount a task's volume.
  - {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [get]}
  # To notice pods that a quota refused, and why a task pod cannot start.
  - {apiGroups: [""], resources: [events], verbs: [list, watch]}
  - {apiGroups: [events.k8s.io], resources: [events], verbs: [create]}
  # To tell which pod a report is from.
  - {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
{{- range $suffix, $role := dict "server" $name "scheduler" "system:kube-scheduler" "volumes" "system:volume-scheduler" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}-{{ $suffix }}
  labels:
    {{- include "evenkeel.labels" $ | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $role | quote }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ $.Release.Namespace | quote }}}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "evenkeel.metadata" . | nindent 2 }}
rules:
  # The built-in role creates any Lease, but can read and renew only kube-scheduler's own.
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [{{ $name }}], verbs: [get, update]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [evenkeel-node-safety], verbs: [get, create, patch]}
  # To find the leader's address.
  - {apiGroups: [""], resources: [pods], verbs: [get]}
  - {apiGroups: [""], resources: [services], resourceNames: [{{ $name }}], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "evenkeel.metadata" . | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}}
