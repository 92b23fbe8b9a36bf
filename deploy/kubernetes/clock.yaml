apiVersion: apps/v1
kind: Deployment
metadata:
  name: inferq-clock
spec:
  replicas: 1 # more are safe: one leads
  selector:
    matchLabels: {app.kubernetes.io/name: inferq, app.kubernetes.io/component: clock}
  template:
    metadata:
      labels: {app.kubernetes.io/name: inferq, app.kubernetes.io/component: clock}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true}
      containers:
        - name: clock
          image: inferq
          args: [clock]
          envFrom: [{secretRef: {name: inferq}}]
          resources:
            requests: {cpu: 100m, memory: 192Mi}
