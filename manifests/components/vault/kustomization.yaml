# Turns the credential vault on in either pool. It needs the Secret egress-mitm-ca: see docs/credentials.md.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: SandboxPool}
    path: pool.yaml
