name: kvkeep

services:
  kvkeep:
    build:
      context: ..
    ports:
      - 127.0.0.1:${KVKEEP_PORT:-8000}:8000
    # A variable with no value here is taken from the shell, if it is set there.
    environment:
      KVKEEP_AUDIT: ${KVKEEP_AUDIT:-0.05}
      # The server must listen beyond the container's loopback. Only the host's loopback reaches the published port.
      KVKEEP_PUBLIC: "true"
      KVKEEP_ALLOW_HOST: ${KVKEEP_ALLOW_HOST:-kvkeep}
      KVKEEP_API_KEY:
      KVKEEP_CACHE_MEMORY:
      KVKEEP_KV:
      KVKEEP_MODEL:
      KVKEEP_POLICY:
      KVKEEP_THREADS:
      KVKEEP_WEIGHTS:
      HF_TOKEN:
    volumes:
      - models:/models
      - sessions:/sessions
    cap_drop: [ALL]
    security_opt: [no-new-privileges:true]
    # Longer than the server waits for running streams.
    stop_grace_period: 45s
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    ports:
      - 127.0.0.1:${PROMETHEUS_PORT:-9090}:9090
    volumes:
      - ./prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.0.2
    ports:
      - 127.0.0.1:${GRAFANA_PORT:-3000}:3000
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/kvkeep.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_SECURITY_ADMIN_PASSWORD:
      # Grafana ignores an empty variable, and then follows grafana.ini.
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: ${GF_SECURITY_ADMIN_PASSWORD:+false}
    volumes:
      - ./grafana/grafana.ini:/etc/grafana/grafana.ini:ro
      - ./grafana/provisioning/datasources:/etc/grafana/provisioning/datasources:ro
      - ./grafana/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    depends_on: [prometheus]
    restart: unless-stopped

volumes:
  models:
  sessions:
  prometheus:
  grafana:
