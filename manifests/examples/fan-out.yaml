# One task for each item, two at a time; a task that gathers their outputs; and a clean-up that always runs.
apiVersion: evenkeel.dev/v1alpha1
kind: FaultTolerantJob
metadata:
  name: word-lengths
spec:
  parallelism: 2
  timeout: 10m
  ttlSecondsAfterFinished: 3600
  # With this template the pods pass Pod Security "restricted".
  podTemplate:
    spec:
      securityContext: {runAsNonRoot: true, runAsUser: 1000, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: main
          image: busybox:1.35
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
  tasks:
    - name: measure
      items: [port, starboard, keel]
      command: [sh, -c, 'echo "length=${#EVENKEEL_ITEM}" >"$EVENKEEL_OUTPUT"']
    - name: gather
      inputs: [{name: LENGTHS, task: measure, output: length}]
      command: [sh, -c, 'echo "$LENGTHS"']
    - name: clean-up
      dependsOn: [gather]
      runAlways: true
      command: [echo, done]
