apiVersion: apps/v1
kind: Deployment
metadata:
  name: expertd-worker
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app.kubernetes.io/name: expertd, app.kubernetes.io/component: worker}
  template:
    metadata:
      labels: {app.kubernetes.io/name: expertd, app.kubernetes.io/component: worker}
    spec:
      containers:
        - name: expertd
          args: [worker, "--bind=0.0.0.0:7001"]
          env:
            - {name: EXPERTD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
          ports:
            - {name: grpc, containerPort: 7001}
          resources:
            requests: {cpu: "2"}
            limits: {memory: 4Gi} # the memory plan follows this
          volumeMounts:
            - {name: models, mountPath: /models}
            - {name: shm, mountPath: /dev/shm}
          # It answers once it has learnt the model from a router. It then fetches its experts into /models.
          startupProbe: {grpc: {port: 7001, service: live}, periodSeconds: 5, failureThreshold: 1440}
          livenessProbe: {grpc: {port: 7001, service: live}, timeoutSeconds: 5}
          readinessProbe: {grpc: {port: 7001}, periodSeconds: 5, timeoutSeconds: 5}
      volumes:
        - {name: models, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 1Gi}}
