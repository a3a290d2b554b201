# Each router and each worker gets one card.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base]
images:
  - name: expertd
    newName: expertd # where you have pushed it
    newTag: gpu
patches:
  - target: {name: expertd-(router|worker), kind: Deployment|StatefulSet}
    patch: |-
      - op: replace
        path: /spec/template/spec/containers/0/resources/limits
        value: {nvidia.com/gpu: 1, memory: 64Gi}
      # A pod that finds no card must fail, and not serve on its CPUs.
      - op: add
        path: /spec/template/spec/containers/0/args/-
        value: --device=cuda:0
  # A rollout must not wait for a spare card.
  - target: {name: expertd-worker, kind: Deployment}
    patch: |-
      - op: replace
        path: /spec/strategy/rollingUpdate
        value: {maxSurge: 0, maxUnavailable: 1}
  # The router sets memory aside for its own share of the experts, which this number tells it.
  - target: {name: expertd-router, kind: StatefulSet}
    patch: |-
      - op: add
        path: /spec/template/spec/containers/0/args/-
        value: --workers=2
