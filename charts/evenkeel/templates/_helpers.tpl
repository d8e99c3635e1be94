{{/* Starts with a letter, as a Service's name must, and leaves room in a host name for the Deployment's suffixes. */}}
{{- define "evenkeel.name" -}}
{{- $release := .Release.Name | replace "." "-" -}}
{{- ternary $release (printf "evenkeel-%s" $release) (hasPrefix "evenkeel" $release) | trunc 45 | trimAll "-" -}}
{{- end }}

{{- define "evenkeel.selector" -}}
app.kubernetes.io/name: evenkeel
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "evenkeel.labels" -}}
{{ include "evenkeel.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
{{- end }}

{{- define "evenkeel.metadata" -}}
name: {{ include "evenkeel.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "evenkeel.labels" . | nindent 2 }}
{{- end }}

{{- define "evenkeel.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{- define "evenkeel.containerSecurity" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: {drop: [ALL]}
{{- end }}

{{/* The upstream release for the cluster's version, which may lack a patch number or have a vendor's, from 100. */}}
{{- define "evenkeel.upstreamVersion" -}}
{{- $version := semver .Capabilities.KubeVersion.Version -}}
v{{ $version.Major }}.{{ $version.Minor }}.{{ ternary $version.Patch 0 (lt (int $version.Patch) 100) }}
{{- end }}
