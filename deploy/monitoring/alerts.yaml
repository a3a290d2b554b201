groups:
  - name: expertd
    rules:
      - alert: ExpertdDown
        expr: up{job="expertd"} == 0 or expertd_ready == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No request can be served. /health says why.
      - alert: ExpertdRequestsFail
        expr: sum(rate(expertd_requests_total{status=~"5.."}[5m])) / sum(rate(expertd_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: More than 1% of requests fail.
      - alert: ExpertdFailsOverOften
        expr: >-
          max(increase(expertd_router_worker_failovers_total[15m])) > 3
          or max(increase(expertd_router_failovers_total[15m])) > 2
        labels: {severity: warning}
        annotations:
          summary: Workers or routers keep being lost.
      - alert: ExpertdPoolHasShrunk
        expr: expertd_workers < max_over_time(expertd_workers[30m])
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A worker has left and has not been replaced.
      - alert: ExpertdQueueIsLong
        expr: histogram_quantile(0.95, sum by (le) (rate(expertd_queue_seconds_bucket[5m]))) > 10
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Requests wait over 10 s for a place in the batch. Add a router.
      - alert: ExpertdKVCacheIsFull
        expr: expertd_router_kv_blocks_used / expertd_router_kv_blocks > 0.95
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The KV cache of {{ $labels.router }} is full. Raise --kv-memory or add a router.
      - alert: ExpertdWorkerStalls
        expr: rate(expertd_worker_stalled_seconds_total[5m]) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.worker }} mostly waits for offloaded experts. Raise --expert-memory or add a worker."
