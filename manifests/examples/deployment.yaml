# Any pod can use Evenkeel's placement, and its replicas are then rebalanced when nodes go or come.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: web
spec:
  replicas: 8
  selector:
    matchLabels: {app: web}
  template:
    metadata:
      labels: {app: web}
    spec:
      schedulerName: evenkeel
      terminationGracePeriodSeconds: 1
      containers:
        - name: web
          image: busybox:1.35
          command: [httpd, -f, -p, "8000"]
          resources: {requests: {cpu: 100m, memory: 64Mi}}
