# gloo and NCCL have no authentication, so only expertd's own pods may reach routers and workers.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: expertd-links
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: expertd}
    matchExpressions:
      - {key: app.kubernetes.io/component, operator: In, values: [router, worker]}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: expertd}
