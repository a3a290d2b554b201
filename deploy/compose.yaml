# docker compose -f deploy/compose.yaml up --build --scale worker=3
name: expertd

x-process: &process
  build:
    context: ..
    dockerfile: deploy/Dockerfile
    target: cpu
  restart: unless-stopped
  init: true
  stop_grace_period: 30s # SIGTERM drains for up to 25 s
  shm_size: 1gb
  volumes:
    - models:/models
    - secrets:/secrets

x-environment: &environment
  # Unless you set a token, the first process to start writes a random one into the volume.
  EXPERTD_CLUSTER_TOKEN: ${EXPERTD_CLUSTER_TOKEN:-}
  EXPERTD_CLUSTER_TOKEN_FILE: /secrets/cluster-token
  EXPERTD_LOG_FORMAT: json

x-health: &health
  interval: 10s
  timeout: 10s
  retries: 3
  start_period: 1h # the first start downloads the model

services:
  api:
    <<: *process
    command: [api, "--router=router:7000", --host=0.0.0.0, --port=8000]
    environment:
      <<: *environment
      EXPERTD_API_KEY: ${EXPERTD_API_KEY:-}
    volumes:
      - secrets:/secrets
    ports:
      - ${HTTP_ADDRESS:-127.0.0.1:8000}:8000
    # Only for the order of stopping: the front end finishes its requests first.
    depends_on: [router, worker]
    healthcheck:
      <<: *health
      test: [CMD, expertd, status] # podman 4 splits an argument that has a space

  router:
    <<: *process
    command: [router, "${MODEL:-ibm-granite/granite-3.1-1b-a400m-instruct}", "--listen=0.0.0.0:7000"]
    environment:
      <<: *environment
      HF_TOKEN: ${HF_TOKEN:-}
      EXPERTD_KV_MEMORY: ${EXPERTD_KV_MEMORY:-}
      EXPERTD_MAX_MODEL_LEN: ${EXPERTD_MAX_MODEL_LEN:-}
      EXPERTD_QUANTIZE: ${EXPERTD_QUANTIZE:-}
    healthcheck:
      <<: *health
      test: [CMD, expertd, probe, "127.0.0.1:7000"]

  # A worker finds the router's download in the volume.
  worker:
    <<: *process
    command: [worker, "--join=router:7000", "--bind=0.0.0.0:7001"]
    environment:
      <<: *environment
      EXPERTD_EXPERT_MEMORY: ${EXPERTD_EXPERT_MEMORY:-}
    deploy:
      replicas: ${WORKERS:-2}
    healthcheck:
      <<: *health
      test: [CMD, expertd, probe, "127.0.0.1:7001"]

  prometheus:
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    ports:
      - 127.0.0.1:9090:9090
    volumes:
      - ./monitoring/prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ./monitoring/alerts.yaml:/etc/prometheus/alerts.yaml:ro
      - prometheus:/prometheus

  grafana:
    profiles: [monitoring]
    image: grafana/grafana:12.1.0
    restart: unless-stopped
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/expertd.json
    ports:
      - 127.0.0.1:3000:3000
    volumes:
      - ./monitoring/grafana/provisioning:/etc/grafana/provisioning:ro
      - ./monitoring/grafana/dashboards:/etc/grafana/dashboards:ro

volumes:
  models:
  secrets:
  prometheus:
