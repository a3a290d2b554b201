apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: expertd-api
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: expertd, app.kubernetes.io/component: api}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: expertd-router
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: expertd, app.kubernetes.io/component: router}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: expertd-worker
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: expertd, app.kubernetes.io/component: worker}
