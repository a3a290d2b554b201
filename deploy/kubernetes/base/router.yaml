apiVersion: v1
kind: Service
metadata:
  name: expertd-router
spec:
  clusterIP: None
  publishNotReadyAddresses: true # a router is ready only once workers have joined it
  selector: {app.kubernetes.io/name: expertd, app.kubernetes.io/component: router}
  ports:
    - {name: grpc, port: 7000}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: expertd-router
spec:
  replicas: 2
  serviceName: expertd-router
  podManagementPolicy: Parallel
  minReadySeconds: 10
  selector:
    matchLabels: {app.kubernetes.io/name: expertd, app.kubernetes.io/component: router}
  template:
    metadata:
      labels: {app.kubernetes.io/name: expertd, app.kubernetes.io/component: router}
    spec:
      containers:
        - name: expertd
          args: [router, "--listen=0.0.0.0:7000"]
          ports:
            - {name: grpc, containerPort: 7000}
          resources:
            requests: {cpu: "2"}
            limits: {memory: 6Gi} # the memory plan follows this
          volumeMounts:
            - {name: models, mountPath: /models}
            - {name: shm, mountPath: /dev/shm}
          # It answers once the model is downloaded and its dense weights are loaded.
          startupProbe: {grpc: {port: 7000, service: live}, periodSeconds: 5, failureThreshold: 720}
          livenessProbe: {grpc: {port: 7000, service: live}, timeoutSeconds: 5}
          readinessProbe: {grpc: {port: 7000}, periodSeconds: 5, timeoutSeconds: 5}
      volumes:
        - {name: models, emptyDir: {}} # a ReadWriteMany claim would save each pod its download
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 1Gi}}
