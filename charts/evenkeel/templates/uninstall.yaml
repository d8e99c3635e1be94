{{- /* With the controller gone, nothing else would take its finalizer off task pods, and they could never be deleted. */}}
{{- $name := printf "%s-uninstall" (include "evenkeel.name" .) }}
{{- $hook := dict "helm.sh/hook" "post-delete" "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded" }}
apiVersion: v1
kind: ServiceAccount
metadata: {name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}, annotations: {{ toJson $hook }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: {{ $name }}, annotations: {{ toJson $hook }}}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: {{ $name }}, annotations: {{ toJson $hook }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  annotations: {{ merge (dict "helm.sh/hook-weight" "1") $hook | toJson }}
spec:
  template:
    spec:
      restartPolicy: Never
      serviceAccountName: {{ $name }}
      securityContext: {{ toJson .Values.podSecurityContext }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      containers:
        - name: release-pods
          image: {{ include "evenkeel.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [release-pods]
          resources: {{ toJson .Values.server.resources }}
          securityContext:
            {{- include "evenkeel.containerSecurity" . | nindent 12 }}
