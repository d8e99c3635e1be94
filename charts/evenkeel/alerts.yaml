groups:
  - name: evenkeel
    rules:
      - alert: EvenkeelHasNoLeader
        expr: absent(evenkeel_leader == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No replica leads, so Evenkeel's pods are not scheduled and no task fails over.
      - alert: EvenkeelBindsAreRefused
        expr: sum(rate(evenkeel_binds_total{result="refused"}[10m])) > 0.1 * sum(rate(evenkeel_binds_total[10m]))
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The API server refuses more than a tenth of Evenkeel's binds.
      - alert: EvenkeelFailsOverOften
        expr: sum(increase(evenkeel_job_events_total{reason="Failover"}[30m])) > 50
        labels: {severity: warning}
        annotations:
          summary: More than 50 tasks lost their primary in half an hour.
      - alert: EvenkeelClusterIsUneven
        expr: evenkeel_balance < 0.8 and evenkeel_leader == 1
        for: 1h
        labels: {severity: info}
        annotations:
          summary: The load has been uneven for an hour. `kubectl evenkeel plan` says why nothing moves.
