# Needs a Secret named inferq with REDIS_URL and INFERQ_ADMIN_KEY; see docs/deploy.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [web.yaml, clock.yaml, scaler.yaml, worker.yaml]
images:
  - name: inferq
    newName: inferq # your registry's name for the image
    newTag: latest
