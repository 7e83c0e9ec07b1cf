groups:
  - name: kvkeep
    rules:
      - alert: KvkeepDown
        expr: up{job="kvkeep"} == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} does not answer"
          description: Read its log. A first start is slow, since it downloads the model.

      # Idle sessions stay until their room is needed, so a full cache alone is normal.
      - alert: KvkeepCacheFull
        expr: |
          kvkeep_cache_allocated_bytes / kvkeep_cache_capacity_bytes > 0.9
          and max_over_time(kvkeep_num_requests_waiting[2m]) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} has {{ $value | humanizePercentage }} of its cache memory in use, and turns wait"
          description: Raise --cache-memory, use --kv int8 or smaller budgets, or add a replica.

      # A session that outgrows the model's context must evict. One that outgrows a smaller allowance lacks only memory.
      - alert: KvkeepSmallAllowance
        expr: |
          sum by (job, instance) (kvkeep_sessions_evicting{policy="auto"})
          / sum by (job, instance) (kvkeep_sessions{policy="auto"}) > 0.25
          and on (job, instance) kvkeep_auto_allowance_entries < kvkeep_context_tokens
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value | humanizePercentage }} of the sessions under auto evict on {{ $labels.instance }}"
          description: Memory holds the allowance below the model's context. Raise --cache-memory, or use --kv int8.

      - alert: KvkeepQueueGrowing
        expr: |
          kvkeep_num_requests_waiting > 0
          and predict_linear(kvkeep_num_requests_waiting[5m], 300) > 0.8 * kvkeep_queue_capacity
        for: 3m
        labels:
          severity: warning
        annotations:
          summary: "The queue of {{ $labels.instance }} is nearly full, or will be in 5 minutes"
          description: Turns arrive faster than they finish. Add a replica or lower the load.

      - alert: KvkeepSlowTokens
        expr: |
          histogram_quantile(0.95,
            sum by (job, instance, policy, le) (rate(kvkeep_inter_token_latency_seconds_bucket[5m]))
          ) > 0.25
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "One token in 20 takes over 250 ms under {{ $labels.policy }} on {{ $labels.instance }}"
          description: Use --weights int8 or smaller budgets, or add a replica. Check that nothing else uses its cores.

      - alert: KvkeepErrors
        expr: |
          sum by (job, instance) (rate(kvkeep_requests_total{outcome="failed"}[5m]))
          / sum by (job, instance) (rate(kvkeep_requests_total[5m])) > 0.01
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests fail on {{ $labels.instance }}"
          description: Read its log. Look for a full disk, a store that cannot be reached, or a faulty plug-in.

      - alert: KvkeepOverloaded
        expr: |
          sum by (job, instance) (rate(kvkeep_requests_total{outcome="overloaded"}[5m]))
          / sum by (job, instance) (rate(kvkeep_requests_total[5m])) > 0.05
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests get a 429 or 503 from {{ $labels.instance }}"
          description: Add a replica or lower the load.

      # Snapshots give way by themselves, so only logs can fill the store.
      - alert: KvkeepStoreFull
        expr: max by (job) (kvkeep_store_log_bytes / (kvkeep_store_capacity_bytes > 0)) > 0.8
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Logs take {{ $value | humanizePercentage }} of --store-size"
          description: At 95% turns are refused. Delete sessions, lower --expire-seconds, or raise --store-size.

      # Audits are few and vary widely, so this averages over replicas and half an hour, and waits for ten of them.
      - alert: KvkeepCostlyEviction
        expr: |
          sum by (job, policy) (increase(kvkeep_eviction_cost_nats_sum[30m]))
          / (sum by (job, policy) (increase(kvkeep_eviction_cost_nats_count[30m])) >= 10) > 0.5
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: 'Eviction under {{ $labels.policy }} costs {{ $value | printf "%.2f" }} nats a token'
          description: Raise the budget, or choose another policy with `kvkeep compare`.
