# Apply ../cpu or ../gpu, which name the image.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [api.yaml, router.yaml, worker.yaml, budgets.yaml, network.yaml]
patches:
  - path: pod.yaml
    target: {kind: Deployment|StatefulSet}
configMapGenerator:
  - name: expertd
    literals:
      - EXPERTD_MODEL=ibm-granite/granite-3.1-1b-a400m-instruct
      - EXPERTD_LOG_FORMAT=json
      # Both list every replica of the router.
      - EXPERTD_ROUTER=expertd-router-0.expertd-router:7000,expertd-router-1.expertd-router:7000
      - EXPERTD_JOIN=expertd-router-0.expertd-router:7000,expertd-router-1.expertd-router:7000
