apiVersion: 1
providers:
  - name: expertd
    options:
      path: /etc/grafana/dashboards
