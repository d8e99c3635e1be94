rule_files: [../charts/evenkeel/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'evenkeel_leader{pod="a"}', values: 1+0x5 0+0x5}
      - {series: 'evenkeel_leader{pod="b"}', values: 0+0x11}
    alert_rule_test:
      - {alertname: EvenkeelHasNoLeader, eval_time: 5m}
      - alertname: EvenkeelHasNoLeader
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No replica leads, so Evenkeel's pods are not scheduled and no task fails over.
