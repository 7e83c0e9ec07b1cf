apiVersion: 1

providers:
  - name: kvkeep
    type: file
    options:
      path: /etc/grafana/dashboards
