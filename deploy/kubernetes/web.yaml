apiVersion: apps/v1
kind: Deployment
metadata:
  name: inferq-web
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: inferq, app.kubernetes.io/component: web}
  template:
    metadata:
      labels: {app.kubernetes.io/name: inferq, app.kubernetes.io/component: web}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # a Service named inferq would set INFERQ_PORT
      terminationGracePeriodSeconds: 60
      securityContext: {runAsNonRoot: true}
      containers:
        - name: web
          image: inferq
          args: [web, --host, 0.0.0.0, --port, "8000"]
          envFrom: [{secretRef: {name: inferq}}]
          ports: [{name: http, containerPort: 8000}]
          resources:
            requests: {cpu: 250m, memory: 256Mi}
          # Not /ready, which fails while every model sleeps: no request could then come in to wake one.
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
---
apiVersion: v1
kind: Service
metadata:
  name: inferq-web
spec:
  selector: {app.kubernetes.io/name: inferq, app.kubernetes.io/component: web}
  ports: [{name: http, port: 80, targetPort: http}]
