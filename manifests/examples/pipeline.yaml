# Three steps in a row. The first is idempotent, so its backup works ahead and has less to do if it takes over.
apiVersion: evenkeel.dev/v1alpha1
kind: FaultTolerantJob
metadata:
  name: nightly
spec:
  tasks:
    - name: extract
      image: busybox:1.35
      idempotent: true
      expectedDuration: 20s
      resources: {requests: {cpu: 100m}}
      command:
        - sh
        - -c
        - |
          for part in $(seq 20); do
            sleep 1
            echo "$(date +%T) attempt $EVENKEEL_ATTEMPT read part $part of 20"
            echo "$((part * 5))%" >"$EVENKEEL_PROGRESS"
          done
          echo rows=42 >"$EVENKEEL_OUTPUT"
    - name: transform
      image: busybox:1.35
      expectedDuration: 3s
      inputs: [{name: ROWS, task: extract, output: rows}]
      command: [sh, -c, 'sleep 3; echo "rows=$((ROWS * 2))" >"$EVENKEEL_OUTPUT"']
    - name: load
      image: busybox:1.35
      expectedDuration: 1s
      inputs: [{name: ROWS, task: transform, output: rows}]
      command: [sh, -c, 'echo "loaded $ROWS rows"']
      retries: 2
