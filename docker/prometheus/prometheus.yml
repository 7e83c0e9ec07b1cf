global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: kvkeep
    static_configs:
      # One target for each replica, never the balancer in front of them.
      - targets: ["kvkeep:8000"]
