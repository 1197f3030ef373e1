# Turns the credential vault on in overlays/sidecar, which then makes a CA of its own.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: Pod}
    path: pod.yaml
