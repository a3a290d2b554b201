apiVersion: v1
kind: Service
metadata:
  name: expertd
spec:
  selector: {app.kubernetes.io/name: expertd, app.kubernetes.io/component: api}
  ports:
    - {name: http, port: 8000}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: expertd-api
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxUnavailable: 0}
  selector:
    matchLabels: {app.kubernetes.io/name: expertd, app.kubernetes.io/component: api}
  template:
    metadata:
      labels: {app.kubernetes.io/name: expertd, app.kubernetes.io/component: api}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
    spec:
      containers:
        - name: expertd
          args: [api, --host=0.0.0.0, --port=8000]
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: 500m, memory: 512Mi}
          lifecycle:
            preStop:
              exec: {command: [sleep, "5"]} # until the Service has stopped sending connections
          startupProbe: {httpGet: {path: /health/live, port: http}, periodSeconds: 2, failureThreshold: 60}
          livenessProbe: {httpGet: {path: /health/live, port: http}, timeoutSeconds: 5}
          # Slow to fail, so that requests can still arrive and wait through a failover.
          readinessProbe: {httpGet: {path: /health, port: http}, timeoutSeconds: 8, failureThreshold: 6}
