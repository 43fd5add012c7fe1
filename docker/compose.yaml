# A server with Prometheus and Grafana, all published only on the host's loopback interface.
#   export MODELS=/path/to/models SLIDEAUG_TOKEN=$(openssl rand -hex 16) GRAFANA_PASSWORD=...
#   docker compose -f docker/compose.yaml up
# Add -f docker/compose.cuda.yaml for a GPU.
name: slideaug
services:
  slideaug:
    image: slideaug:cpu
    build: {context: .., dockerfile: docker/Dockerfile}
    # TLS is off because only these containers share the network.
    command: [serve, --models=/models, "--listen=0.0.0.0:50051", "--metrics=0.0.0.0:9464", --insecure]
    environment:
      SLIDEAUG_TOKEN: ${SLIDEAUG_TOKEN:?generate a token with openssl rand -hex 16}
    volumes: ["${MODELS:?set it to the model directory}:/models:ro"]
    ports: ["127.0.0.1:50051:50051"]
    healthcheck:
      test: [CMD, slideaug, inspect, "--server=127.0.0.1:50051", --retry-for=0, --timeout=5]
      start_period: 10m
    read_only: true
    # LibTorch extracts a .pt2 encoder here and loads its shared library.
    tmpfs: ["/tmp:exec"]
    cap_drop: [ALL]
    restart: unless-stopped
    stop_grace_period: 30s
  prometheus:
    image: prom/prometheus:v3.5.0
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ../deploy/slideaug/files/alerts.yaml:/etc/prometheus/alerts.yaml:ro
      - prometheus:/prometheus
    ports: ["127.0.0.1:9090:9090"]
  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?set it to the Grafana admin password}
    volumes:
      - ./grafana/datasources.yaml:/etc/grafana/provisioning/datasources/slideaug.yaml:ro
      - ./grafana/dashboards.yaml:/etc/grafana/provisioning/dashboards/slideaug.yaml:ro
      - ../deploy/slideaug/files/dashboard.json:/dashboards/slideaug.json:ro
    ports: ["127.0.0.1:3000:3000"]
volumes:
  prometheus:
