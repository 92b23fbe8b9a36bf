# One pool: a worker beside a vLLM. Copy it for another model or role, and declare its name with --target.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: inferq-worker
spec:
  # No replicas here, so that applying this file again does not undo the scaler's count.
  selector:
    matchLabels: {app.kubernetes.io/name: inferq, app.kubernetes.io/component: worker}
  template:
    metadata:
      labels: {app.kubernetes.io/name: inferq, app.kubernetes.io/component: worker}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60 # above the worker's --drain-timeout
      initContainers:
        # A sidecar (Kubernetes 1.29 or newer) is stopped after the worker, so the worker can drain.
        - name: engine
          restartPolicy: Always
          image: vllm/vllm-openai
          args: [--model, HuggingFaceTB/SmolLM2-360M-Instruct, --port, "8001", --host, 127.0.0.1]
          resources:
            limits: {nvidia.com/gpu: 1}
          # Run inside the container, since the engine has no key and so listens on loopback only.
          startupProbe:
            exec: &health
              command: [python3, -c, "import urllib.request as web; web.urlopen('http://127.0.0.1:8001/health')"]
            timeoutSeconds: 5
            periodSeconds: 5
            failureThreshold: 120
          livenessProbe:
            exec: *health
            timeoutSeconds: 10
            failureThreshold: 6
      containers:
        - name: worker
          image: inferq
          args: [worker, --engine, "http://127.0.0.1:8001"]
          securityContext: {runAsNonRoot: true}
          env:
            - name: INFERQ_NAME # how the scaler knows which worker is which pod
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: REDIS_URL
              valueFrom: {secretKeyRef: {name: inferq, key: REDIS_URL}}
          resources:
            requests: {cpu: 250m, memory: 192Mi}
