global:
  scrape_interval: 15s
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: slideaug
    static_configs:
      - targets: ["slideaug:9464"]
