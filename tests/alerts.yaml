# Input for `promtool test rules`. No alert fires in the first 30 minutes. The series then change,
# and every alert fires in the next 30.
rule_files: [../deploy/slideaug/files/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'slideaug_ready{instance="a"}', values: 1x30 0x30}
      - {series: 'slideaug_ready{instance="b"}', values: 0x60}
      - {series: 'slideaug_requests_total{instance="a", code="OK"}', values: 0+100x60}
      - {series: 'slideaug_requests_total{instance="a", code="INVALID_ARGUMENT"}', values: 0+9x60}
      - {series: 'slideaug_requests_total{instance="a", code="INTERNAL"}', values: 0x30 1+1x30}
      - {series: 'slideaug_requests_total{instance="a", code="RESOURCE_EXHAUSTED"}', values: 0+5x30 200+50x30}
      - {series: 'slideaug_requests_total{instance="a", code="UNAUTHENTICATED"}', values: 0+1x30 35+5x30}
      - {series: 'slideaug_queued_batches{instance="a"}', values: 3x60}
      - {series: 'slideaug_compute_seconds_count{instance="a"}', values: 0+9x30 270x30}
      - {series: 'slideaug_queued_batches{instance="b"}', values: 0x60}
      - {series: 'slideaug_model_info{instance="a", model="m", digest="1"}', values: 1x60}
      - {series: 'slideaug_model_info{instance="b", model="m", digest="1"}', values: 1x30 stale}
      - {series: 'slideaug_model_info{instance="b", model="m", digest="2"}', values: _x31 1x30}
    promql_expr_test:
      - {eval_time: 29m, expr: ALERTS, exp_samples: []}
      - eval_time: 59m
        expr: count by (alertname) (ALERTS{alertstate="firing"})
        exp_samples:
          - {labels: '{alertname="SlideaugBadCredentials"}', value: 1}
          - {labels: '{alertname="SlideaugDown"}', value: 1}
          - {labels: '{alertname="SlideaugFailing"}', value: 1}
          - {labels: '{alertname="SlideaugModelsDiffer"}', value: 1}
          - {labels: '{alertname="SlideaugOverloaded"}', value: 1}
          - {labels: '{alertname="SlideaugStuck"}', value: 1}
