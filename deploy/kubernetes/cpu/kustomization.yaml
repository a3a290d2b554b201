apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base]
images:
  - name: expertd
    newName: expertd # where you have pushed it
    newTag: cpu
