# Prometheus alert rules. docs/deploying.md says what to do about each.
groups:
  - name: dfbnet
    rules:
      - alert: DfbnetDrift
        expr: dfbnet_audit_alarm == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The traffic of {{ $labels.model }} is no longer like its certificate's sample.

      # Only where no error budget holds the bound.
      - alert: DfbnetAnswersChanging
        expr: |
          increase(dfbnet_audit_disagreements_total[1h]) / increase(dfbnet_audit_sampled_total[1h])
            > 1.5 * dfbnet_audit_bound
          and increase(dfbnet_audit_disagreements_total[1h]) >= 30
          unless dfbnet_steering_bound
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the audited answers of {{ $labels.model }} changed."

      - alert: DfbnetExitsHeld
        expr: dfbnet_exits_held == 1
        labels: {severity: warning}
        annotations:
          summary: A reload lost the certificate of {{ $labels.model }}, so its exits are closed.

      - alert: DfbnetMostlyBypassed
        expr: rate(dfbnet_steering_bypassed_total[30m]) / rate(dfbnet_steering_answers_total[30m]) > 0.5
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: The exits of {{ $labels.model }} do not suit this traffic, and are bypassed.

      - alert: DfbnetNoSavings
        expr: dfbnet_time_saved_ratio < -0.05
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: The exits of {{ $labels.model }} cost more than they save.

      - alert: DfbnetLearningFails
        expr: dfbnet_learning_failing == 1 or increase(dfbnet_learning_failures_total[3h]) >= 3
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} cannot learn, and keeps serving its current version."

      - alert: DfbnetReloadFailed
        expr: increase(dfbnet_reloads_total{result="failed"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: A reload failed, and the old bundles still serve.

      - alert: DfbnetRefusing
        expr: |
          sum without (route, status) (rate(dfbnet_requests_total{status=~"5.."}[5m]))
            / sum without (route, status) (rate(dfbnet_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests get a 5xx."
