global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  # One job for each pipeline. Its targets are all the servers that share that pipeline's index.
  - job_name: pipeline
    static_configs:
      - targets: ["127.0.0.1:8080"]
    # With api_keys:
    # authorization: {credentials_file: /etc/prometheus/pipeline.key}
    # Behind a proxy, under root_path:
    # metrics_path: /ml/a/metrics
