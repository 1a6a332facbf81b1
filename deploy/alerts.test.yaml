# promtool test rules deploy/alerts.test.yaml
rule_files: [alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'dfbnet_audit_bound{model="calm"}', values: 0.02x90}
      - {series: 'dfbnet_audit_sampled_total{model="calm"}', values: 0+100x90}
      - {series: 'dfbnet_audit_disagreements_total{model="calm"}', values: 0+2x90}
      - {series: 'dfbnet_audit_bound{model="drifted"}', values: 0.02x90}
      - {series: 'dfbnet_audit_sampled_total{model="drifted"}', values: 0+100x90}
      - {series: 'dfbnet_audit_disagreements_total{model="drifted"}', values: 0+6x90}
      - {series: 'dfbnet_steering_bound{model="held"}', values: 0.02x90}
      - {series: 'dfbnet_audit_bound{model="held"}', values: 0.02x90}
      - {series: 'dfbnet_audit_sampled_total{model="held"}', values: 0+100x90}
      - {series: 'dfbnet_audit_disagreements_total{model="held"}', values: 0+6x90}
      - {series: 'dfbnet_requests_total{route="/classify", status="200"}', values: 0+95x90}
      - {series: 'dfbnet_requests_total{route="/classify", status="503"}', values: 0+5x90}
    alert_rule_test:
      - alertname: DfbnetAnswersChanging
        eval_time: 80m
        exp_alerts:
          - exp_labels: {model: drifted, severity: critical}
            exp_annotations: {summary: 6% of the audited answers of drifted changed.}
      - alertname: DfbnetRefusing
        eval_time: 80m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: 5% of requests get a 5xx.}
