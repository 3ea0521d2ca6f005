# For docker-compose.yml. Workers are found by name, so one that is not running is not a failed target.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: rerankq
    dns_sd_configs:
      - names: [worker, gpu-worker]
        type: A
        port: 8080
