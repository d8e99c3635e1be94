{{- $verbs := dict "view" (list "get" "list" "watch") "edit" (list "create" "update" "patch" "delete" "deletecollection") }}
{{- range $role, $allowed := $verbs }}
---
# Part of the built-in role of the same name. Only the controller writes a job's status.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "evenkeel.name" $ }}-{{ $role }}
  labels:
    {{- include "evenkeel.labels" $ | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-{{ $role }}: "true"
rules:
  - {apiGroups: [evenkeel.dev], resources: [faulttolerantjobs], verbs: {{ toJson $allowed }}}
{{- end }}
