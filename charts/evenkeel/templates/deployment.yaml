{{- $name := include "evenkeel.name" . }}
{{- $weights := list }}
{{- range $resource, $weight := .Values.placement.weights }}
{{- if $weight }}
{{- $weights = append $weights (printf "%s=%v" $resource $weight) }}
{{- end }}
{{- end }}
{{- if not $weights }}
{{- fail "placement.weights must give some resource a weight above 0" }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "evenkeel.metadata" . | nindent 2 }}
spec:
  replicas: {{ .Values.replicas }}
  selector:
    matchLabels:
      {{- include "evenkeel.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "evenkeel.labels" . | nindent 8 }}
      annotations:
        checksum/config: {{ include (print .Template.BasePath "/scheduler-config.yaml") . | sha256sum }}
        kubectl.kubernetes.io/default-container: evenkeel
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      serviceAccountName: {{ $name }}
      priorityClassName: {{ .Values.priorityClassName | default $name }}
      enableServiceLinks: false
      securityContext: {{ toJson .Values.podSecurityContext }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations:
        # A replica on a dead node is replaced soon, so that there is again one to stand by.
        - {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 30}
        - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute, tolerationSeconds: 30}
        {{- with .Values.tolerations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      topologySpreadConstraints:
        {{- range $key, $when := dict "kubernetes.io/hostname" "DoNotSchedule" "topology.kubernetes.io/zone" "ScheduleAnyway" }}
        - topologyKey: {{ $key }}
          whenUnsatisfiable: {{ $when }}
          maxSkew: 1
          nodeTaintsPolicy: Honor
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels:
              {{- include "evenkeel.selector" $ | nindent 14 }}
        {{- end }}
      containers:
        - name: evenkeel
          image: {{ include "evenkeel.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - serve
            - --namespace={{ .Release.Namespace }}
            - --lease={{ $name }}
            - --hostname=$(POD_NAME)
            - --node=$(NODE_NAME)
            - --pod-ip=$(POD_IPS)
            - --report-service={{ $name }}
            - {{ printf "--shim-image=%s" (include "evenkeel.image" .) | quote }}
            - --shim-pull-policy={{ .Values.image.pullPolicy }}
            - --standby-scale-up={{ (.Values.standbys).scaleUp | default false }}
            - {{ printf "--weights=%s" (join "," $weights) | quote }}
            - --headroom={{ .Values.placement.headroom }}
            - --direct-binding={{ .Values.placement.directBinding }}
            {{- with .Values.rebalance }}
            - --rebalance={{ ternary (ternary "dry-run" "on" .dryRun) "off" .enabled }}
            - {{ printf "--levels=%s" (join "," .levels) | quote }}
            - --least-balance={{ .leastBalance }}
            - --band={{ .band }}
            - --busy={{ .busy }}
            - --least-age={{ int .leastAgeSeconds }}
            - --moves-in-flight={{ int .movesInFlight }}
            {{- /* An upgrade with --reuse-values lacks these. */}}
            {{- range $key, $flag := dict "batchAgeSeconds" "batch-age" "imbalanceSeconds" "imbalance-duration" "cooldownSeconds" "cooldown" "defaultTolerationSeconds" "default-toleration" }}
            {{- if hasKey $.Values.rebalance $key }}
            - --{{ $flag }}={{ get $.Values.rebalance $key | int }}
            {{- end }}
            {{- end }}
            {{- end }}
          env:
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: POD_IPS, valueFrom: {fieldRef: {fieldPath: status.podIPs}}}
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: RUST_LOG, value: {{ .Values.server.logLevel | quote }}}
          ports:
            - {name: metrics, containerPort: 8080}
            - {name: reports, containerPort: 8081}
          readinessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 3
          livenessProbe: &server-is-alive
            httpGet: {path: /healthz, port: 8080}
            periodSeconds: 3
            timeoutSeconds: 3
            terminationGracePeriodSeconds: 2
          resources: {{ toJson .Values.server.resources }}
          securityContext:
            {{- include "evenkeel.containerSecurity" . | nindent 12 }}
        - name: kube-scheduler
          {{- with .Values.kubeScheduler.image }}
          image: {{ printf "%s:%s" .repository (.tag | default (include "evenkeel.upstreamVersion" $)) | quote }}
          imagePullPolicy: {{ .pullPolicy }}
          {{- end }}
          command: [kube-scheduler, --config=/etc/evenkeel/kube-scheduler.yaml, --authentication-skip-lookup]
          # A kube-scheduler that is too new for the cluster never syncs its informers, and never joins the election.
          startupProbe:
            httpGet: {path: /readyz, port: 10259, scheme: HTTPS}
            periodSeconds: 1
            timeoutSeconds: 3
            failureThreshold: 600
          # This container holds the Lease, so it is the one to restart when the server hangs.
          livenessProbe: *server-is-alive
          resources: {{ toJson .Values.kubeScheduler.resources }}
          securityContext:
            {{- include "evenkeel.containerSecurity" . | nindent 12 }}
          volumeMounts:
            - {name: config, mountPath: /etc/evenkeel, readOnly: true}
      volumes:
        - {name: config, configMap: {name: {{ $name }}}}
