# A sample for Prometheus. The alert rules and the dashboard expect the job to be named netagent.
rule_files:
  - alerts.yaml

scrape_configs:
  - job_name: netagent
    scrape_interval: 30s
    static_configs:
      # Each host's metrics_address.
      - targets: ["127.0.0.1:9698"]
