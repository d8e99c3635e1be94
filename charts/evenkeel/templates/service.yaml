apiVersion: v1
kind: Service
metadata:
  {{- include "evenkeel.metadata" . | nindent 2 }}
  # With this and appProtocol, Linkerd and Istio balance connections rather than requests, so shims stay with the leader.
  annotations:
    config.linkerd.io/opaque-ports: "8081"
spec:
  selector:
    {{- include "evenkeel.selector" . | nindent 4 }}
  # Shims report to the first port.
  ports:
    - {name: reports, port: 8081, targetPort: reports, appProtocol: tcp}
    - {name: metrics, port: 8080, targetPort: metrics}
