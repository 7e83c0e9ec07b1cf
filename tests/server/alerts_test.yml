# For `promtool test rules`. Each alert has a replica that should raise it, and a near miss that should not.
rule_files:
  - ../../docker/prometheus/alerts.yml

tests:
  - name: down
    interval: 1m
    input_series:
      - {series: 'up{job="kvkeep", instance="dead"}', values: 1 0x9}
      - {series: 'up{job="kvkeep", instance="restarted"}', values: 1 1 1 1 0 0 1x4}
      - {series: 'up{job="other", instance="dead"}', values: 0x10}
    alert_rule_test:
      - eval_time: 5m
        alertname: KvkeepDown
        exp_alerts:
          - exp_labels: {job: kvkeep, instance: dead, severity: critical}
            exp_annotations:
              summary: dead does not answer
              description: Read its log. A first start is slow, since it downloads the model.

  - name: small allowance
    interval: 1m
    input_series:
      - {series: 'kvkeep_sessions_evicting{instance="short", policy="auto"}', values: 4x20}
      - {series: 'kvkeep_sessions{instance="short", policy="auto"}', values: 10x20}
      - {series: 'kvkeep_auto_allowance_entries{instance="short"}', values: 2048x20}
      - {series: 'kvkeep_context_tokens{instance="short"}', values: 8192x20}
      - {series: 'kvkeep_sessions_evicting{instance="short-chats", policy="auto"}', values: 2x20}
      - {series: 'kvkeep_sessions{instance="short-chats", policy="auto"}', values: 10x20}
      - {series: 'kvkeep_auto_allowance_entries{instance="short-chats"}', values: 2048x20}
      - {series: 'kvkeep_context_tokens{instance="short-chats"}', values: 8192x20}
      - {series: 'kvkeep_sessions_evicting{instance="whole-context", policy="auto"}', values: 9x20}
      - {series: 'kvkeep_sessions{instance="whole-context", policy="auto"}', values: 10x20}
      - {series: 'kvkeep_auto_allowance_entries{instance="whole-context"}', values: 8192x20}
      - {series: 'kvkeep_context_tokens{instance="whole-context"}', values: 8192x20}
      - {series: 'kvkeep_sessions_evicting{instance="by-choice", policy="sink"}', values: 9x20}
      - {series: 'kvkeep_sessions{instance="by-choice", policy="sink"}', values: 10x20}
      - {series: 'kvkeep_auto_allowance_entries{instance="by-choice"}', values: 2048x20}
      - {series: 'kvkeep_context_tokens{instance="by-choice"}', values: 8192x20}
    alert_rule_test:
      - {eval_time: 14m, alertname: KvkeepSmallAllowance}
      - eval_time: 16m
        alertname: KvkeepSmallAllowance
        exp_alerts:
          - exp_labels: {instance: short, severity: warning}
            exp_annotations:
              summary: 40% of the sessions under auto evict on short
              description: Memory holds the allowance below the model's context. Raise --cache-memory, or use --kv int8.

  - name: full cache
    interval: 1m
    input_series:
      - {series: 'kvkeep_cache_allocated_bytes{instance="pressed"}', values: 95x10}
      - {series: 'kvkeep_cache_capacity_bytes{instance="pressed"}', values: 100x10}
      - {series: 'kvkeep_num_requests_waiting{instance="pressed"}', values: 2 0 2 0 2 0 2 0 2 0 2}
      - {series: 'kvkeep_cache_allocated_bytes{instance="idle"}', values: 99x10}
      - {series: 'kvkeep_cache_capacity_bytes{instance="idle"}', values: 100x10}
      - {series: 'kvkeep_num_requests_waiting{instance="idle"}', values: 0x10}
      - {series: 'kvkeep_cache_allocated_bytes{instance="roomy"}', values: 95x10}
      - {series: 'kvkeep_cache_capacity_bytes{instance="roomy"}', values: 200x10}
      - {series: 'kvkeep_num_requests_waiting{instance="roomy"}', values: 2x10}
    alert_rule_test:
      - {eval_time: 4m, alertname: KvkeepCacheFull}
      - eval_time: 9m
        alertname: KvkeepCacheFull
        exp_alerts:
          - exp_labels: {instance: pressed, severity: warning}
            exp_annotations:
              summary: pressed has 95% of its cache memory in use, and turns wait
              description: Raise --cache-memory, use --kv int8 or smaller budgets, or add a replica.

  - name: growing queue
    interval: 1m
    input_series:
      - {series: 'kvkeep_num_requests_waiting{instance="growing"}', values: 0+7x10}
      - {series: 'kvkeep_queue_capacity{instance="growing"}', values: 100x10}
      - {series: 'kvkeep_num_requests_waiting{instance="full"}', values: 100x10}
      - {series: 'kvkeep_queue_capacity{instance="full"}', values: 100x10}
      - {series: 'kvkeep_num_requests_waiting{instance="level"}', values: 70x10}
      - {series: 'kvkeep_queue_capacity{instance="level"}', values: 100x10}
      - {series: 'kvkeep_num_requests_waiting{instance="burst"}', values: 0x6 90 40 0 0}
      - {series: 'kvkeep_queue_capacity{instance="burst"}', values: 100x10}
    alert_rule_test:
      - eval_time: 10m
        alertname: KvkeepQueueGrowing
        exp_alerts:
          - exp_labels: {instance: growing, severity: warning}
            exp_annotations:
              summary: The queue of growing is nearly full, or will be in 5 minutes
              description: Turns arrive faster than they finish. Add a replica or lower the load.
          - exp_labels: {instance: full, severity: warning}
            exp_annotations:
              summary: The queue of full is nearly full, or will be in 5 minutes
              description: Turns arrive faster than they finish. Add a replica or lower the load.

  - name: slow tokens
    interval: 1m
    input_series:
      - {series: 'kvkeep_inter_token_latency_seconds_bucket{instance="a", policy="h2o", le="0.25"}', values: 0+90x10}
      - {series: 'kvkeep_inter_token_latency_seconds_bucket{instance="a", policy="h2o", le="0.5"}', values: 0+100x10}
      - {series: 'kvkeep_inter_token_latency_seconds_bucket{instance="a", policy="h2o", le="+Inf"}', values: 0+100x10}
      - {series: 'kvkeep_inter_token_latency_seconds_bucket{instance="a", policy="sink", le="0.25"}', values: 0+970x10}
      - {series: 'kvkeep_inter_token_latency_seconds_bucket{instance="a", policy="sink", le="0.5"}', values: 0+1000x10}
      - {series: 'kvkeep_inter_token_latency_seconds_bucket{instance="a", policy="sink", le="+Inf"}', values: 0+1000x10}
    alert_rule_test:
      - eval_time: 10m
        alertname: KvkeepSlowTokens
        exp_alerts:
          - exp_labels: {instance: a, policy: h2o, severity: warning}
            exp_annotations:
              summary: One token in 20 takes over 250 ms under h2o on a
              description: Use --weights int8 or smaller budgets, or add a replica. Check that nothing else uses its cores.

  - name: errors and overload
    interval: 1m
    input_series:
      - {series: 'kvkeep_requests_total{instance="failing", outcome="finished"}', values: 0+98x10}
      - {series: 'kvkeep_requests_total{instance="failing", outcome="failed"}', values: 0+2x10}
      - {series: 'kvkeep_requests_total{instance="busy", outcome="finished"}', values: 0+90x10}
      - {series: 'kvkeep_requests_total{instance="busy", outcome="overloaded"}', values: 0+10x10}
      - {series: 'kvkeep_requests_total{instance="misused", outcome="refused"}', values: 0+500x10}
      - {series: 'kvkeep_requests_total{instance="misused", outcome="aborted"}', values: 0+500x10}
      - {series: 'kvkeep_requests_total{instance="misused", outcome="failed"}', values: 0+1x10}
      - {series: 'kvkeep_requests_total{instance="misused", outcome="overloaded"}', values: 0+10x10}
      - {series: 'kvkeep_requests_total{instance="idle", outcome="failed"}', values: 7x10}
    alert_rule_test:
      - eval_time: 10m
        alertname: KvkeepErrors
        exp_alerts:
          - exp_labels: {instance: failing, severity: critical}
            exp_annotations:
              summary: 2% of requests fail on failing
              description: Read its log. Look for a full disk, a store that cannot be reached, or a faulty plug-in.
      - eval_time: 10m
        alertname: KvkeepOverloaded
        exp_alerts:
          - exp_labels: {instance: busy, severity: warning}
            exp_annotations:
              summary: 10% of requests get a 429 or 503 from busy
              description: Add a replica or lower the load.

  - name: costly eviction
    interval: 5m
    input_series:
      - {series: 'kvkeep_eviction_cost_nats_sum{instance="a", policy="window"}', values: 0+3x10}
      - {series: 'kvkeep_eviction_cost_nats_count{instance="a", policy="window"}', values: 0+3x10}
      - {series: 'kvkeep_eviction_cost_nats_sum{instance="b", policy="window"}', values: 0+1x10}
      - {series: 'kvkeep_eviction_cost_nats_count{instance="b", policy="window"}', values: 0+2x10}
      - {series: 'kvkeep_eviction_cost_nats_sum{instance="a", policy="sink"}', values: 0+1x10}
      - {series: 'kvkeep_eviction_cost_nats_count{instance="a", policy="sink"}', values: 0+5x10}
      - {series: 'kvkeep_eviction_cost_nats_sum{instance="a", policy="rare"}', values: 0+2x10}
      - {series: 'kvkeep_eviction_cost_nats_count{instance="a", policy="rare"}', values: 0+1x10}
    alert_rule_test:
      - eval_time: 45m
        alertname: KvkeepCostlyEviction
        exp_alerts:
          - exp_labels: {policy: window, severity: warning}
            exp_annotations:
              summary: Eviction under window costs 0.80 nats a token
              description: Raise the budget, or choose another policy with `kvkeep compare`.

  - name: a full store
    interval: 1m
    input_series:
      - {series: 'kvkeep_store_log_bytes{job="full"}', values: 90x10}
      - {series: 'kvkeep_store_capacity_bytes{job="full"}', values: 100x10}
      - {series: 'kvkeep_store_log_bytes{job="roomy"}', values: 50x10}
      - {series: 'kvkeep_store_capacity_bytes{job="roomy"}', values: 100x10}
      - {series: 'kvkeep_store_log_bytes{job="unlimited"}', values: 90x10}
      - {series: 'kvkeep_store_capacity_bytes{job="unlimited"}', values: 0x10}
    alert_rule_test:
      - eval_time: 7m
        alertname: KvkeepStoreFull
        exp_alerts:
          - exp_labels: {job: full, severity: warning}
            exp_annotations:
              summary: Logs take 90% of --store-size
              description: At 95% turns are refused. Delete sessions, lower --expire-seconds, or raise --store-size.
