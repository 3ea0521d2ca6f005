# Kafka and a CPU worker. Programs on the host use localhost:9092. The profiles add:
#
#   docker compose --profile gpu up --scale worker=0    a worker on each GPU, in place of the CPU one
#   docker compose --profile monitoring up              Prometheus on :9090 and Grafana on :3000
#   RERANKQ_CACHE__REDIS_URL=redis://redis docker compose --profile redis up    a shared cache

x-worker: &worker
  depends_on:
    kafka:
      condition: service_healthy
  environment:
    RERANKQ_KAFKA__BOOTSTRAP_SERVERS: kafka:19092
    # These have the values that they have in your shell, if any.
    RERANKQ_CACHE__REDIS_URL:
    RERANKQ_MODEL:
    HF_TOKEN:
  volumes:
    - models:/home/rerankq/.cache
  restart: unless-stopped
  stop_grace_period: 60s

services:
  kafka:
    image: apache/kafka:4.2.0
    ports:
      - 127.0.0.1:9092:9092
    # Setting one property discards all of the image's defaults, so this is the whole configuration.
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: HOST://:9092,INTERNAL://:19092,CONTROLLER://:9093
      KAFKA_ADVERTISED_LISTENERS: HOST://127.0.0.1:9092,INTERNAL://kafka:19092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: HOST:PLAINTEXT,INTERNAL:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: INTERNAL
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      KAFKA_SHARE_COORDINATOR_STATE_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_SHARE_COORDINATOR_STATE_TOPIC_MIN_ISR: 1
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
      # As on the topics that rerankq creates, in case a producer gets there first.
      KAFKA_MESSAGE_MAX_BYTES: 17825792
      KAFKA_NUM_PARTITIONS: 24
    volumes:
      - kafka:/var/lib/kafka/data
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-broker-api-versions.sh, --bootstrap-server, "kafka:19092"]
      interval: 10s
      timeout: 10s
      retries: 12

  worker:
    <<: *worker
    build: { context: ., dockerfile: ops/Dockerfile, target: cpu }
    ports:
      - 127.0.0.1:8080:8080

  gpu-worker:
    <<: *worker
    profiles: [gpu]
    build: { context: ., dockerfile: ops/Dockerfile, target: cuda }
    ports:
      - 127.0.0.1:8081:8080
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: all, capabilities: [gpu] }

  redis:
    profiles: [redis]
    image: redis:8
    command: [redis-server, --save, "", --maxmemory, 256mb, --maxmemory-policy, allkeys-lru]

  prometheus:
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    ports:
      - 127.0.0.1:9090:9090
    volumes:
      - ./ops/prometheus:/etc/prometheus:ro
      - prometheus:/prometheus

  grafana:
    profiles: [monitoring]
    image: grafana/grafana:12.1.0
    ports:
      - 127.0.0.1:3000:3000
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/rerankq.json
    volumes:
      - ./ops/grafana/datasource.yml:/etc/grafana/provisioning/datasources/prometheus.yml:ro
      - ./ops/grafana/dashboard.json:/etc/grafana/rerankq.json:ro

volumes:
  kafka:
  models:
  prometheus:
