# What every pod has in common.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  template:
    spec:
      enableServiceLinks: false # a Service named expertd would set EXPERTD_PORT=tcp://...
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 40
      securityContext: {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: expertd
          image: expertd
          envFrom:
            - configMapRef: {name: expertd}
            - secretRef: {name: expertd} # may also hold HF_TOKEN
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
