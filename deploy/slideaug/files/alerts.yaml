groups:
  - name: slideaug
    rules:
      - alert: SlideaugDown
        expr: absent(slideaug_ready == 1)
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "No replica has been ready for 2 minutes, so trainers' calls fail."}
      - alert: SlideaugFailing
        expr: sum by (instance) (increase(slideaug_requests_total{code=~"INTERNAL|UNAVAILABLE|UNKNOWN"}[10m])) > 0
        labels: {severity: warning}
        annotations: {summary: "Calls fail with a server error. The server's log has their request IDs."}
      - alert: SlideaugOverloaded
        expr: >-
          sum(rate(slideaug_requests_total{code="RESOURCE_EXHAUSTED"}[5m]))
          / sum(rate(slideaug_requests_total[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "More than 10% of calls are rejected with RESOURCE_EXHAUSTED. Add a replica."}
      - alert: SlideaugStuck
        expr: >-
          sum by (instance) (min_over_time(slideaug_queued_batches[5m])) > 0
          unless sum by (instance) (increase(slideaug_compute_seconds_count[5m])) > 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "Batches are queued, and none has finished for 5 minutes."}
      - alert: SlideaugModelsDiffer
        expr: count by (namespace, model) (count by (namespace, model, digest) (slideaug_model_info)) > 1
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "Replicas serve different digests under one model name, so trainers get mixed results."}
      - alert: SlideaugBadCredentials
        expr: sum(increase(slideaug_requests_total{code="UNAUTHENTICATED"}[10m])) > 20
        labels: {severity: warning}
        annotations: {summary: "More than 20 calls in 10 minutes failed authentication. The server's log has the peer addresses."}
