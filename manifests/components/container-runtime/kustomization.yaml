# Turns either pool into one for the container runtime, by taking out what only Firecracker has.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: SandboxPool}
    path: pool.yaml
