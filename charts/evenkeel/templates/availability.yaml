apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "evenkeel.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "evenkeel.selector" . | nindent 6 }}
{{- if not .Values.priorityClassName }}
---
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: {{ include "evenkeel.name" . }}
  labels:
    {{- include "evenkeel.labels" . | nindent 4 }}
value: 1000000000
description: For Evenkeel's own pods, on which the pods that it schedules depend.
{{- end }}
