global:
  scrape_interval: 10s
  evaluation_interval: 10s

rule_files:
  - alerts.yaml

scrape_configs:
  - job_name: expertd
    static_configs:
      - targets: ["api:8000"]
