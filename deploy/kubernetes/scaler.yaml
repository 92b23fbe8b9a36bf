apiVersion: v1
kind: ServiceAccount
metadata:
  name: inferq-scaler
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: inferq-scaler
rules:
  - {apiGroups: [apps], resources: [deployments], verbs: [get]}
  - {apiGroups: [apps], resources: [deployments/scale], verbs: [patch]}
  - {apiGroups: [""], resources: [pods], verbs: [list, patch, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: inferq-scaler
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: inferq-scaler}
subjects: [{kind: ServiceAccount, name: inferq-scaler}]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: inferq-scaler
spec:
  replicas: 1 # more are safe: one leads
  selector:
    matchLabels: {app.kubernetes.io/name: inferq, app.kubernetes.io/component: scaler}
  template:
    metadata:
      labels: {app.kubernetes.io/name: inferq, app.kubernetes.io/component: scaler}
    spec:
      serviceAccountName: inferq-scaler
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true}
      containers:
        - name: scaler
          image: inferq
          args: [scaler, --provider, kubernetes]
          envFrom: [{secretRef: {name: inferq}}]
          resources:
            requests: {cpu: 100m, memory: 192Mi}
