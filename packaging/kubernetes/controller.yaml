apiVersion: apps/v1
kind: Deployment
metadata: {name: gardenadm-controller, namespace: kube-system}
spec:
  replicas: 2
  selector: {matchLabels: {app: gardenadm-controller}}
  template:
    metadata: {labels: {app: gardenadm-controller}}
    spec:
      serviceAccountName: gardenadm-controller
      priorityClassName: system-cluster-critical
      # It may approve any client certificate, so no worker must see its token.
      nodeSelector: {node-role.kubernetes.io/control-plane: ""}
      tolerations: [{key: node-role.kubernetes.io/control-plane, operator: Exists}]
      containers:
      - name: controller
        image: $IMAGE
        command: [/gardenadm, controller, "--listen=0.0.0.0:2753", --log-format=json]
        ports: [{name: http, containerPort: 2753}]
        livenessProbe: {httpGet: {path: /healthz, port: http}}
        readinessProbe: {httpGet: {path: /readyz, port: http}}
        resources: {requests: {cpu: 10m, memory: 20Mi}}
        securityContext:
          allowPrivilegeEscalation: false
          capabilities: {drop: [ALL]}
          readOnlyRootFilesystem: true
          runAsNonRoot: true
          runAsUser: 65532
          seccompProfile: {type: RuntimeDefault}
