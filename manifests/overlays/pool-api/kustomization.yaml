# A pool that watches the rules through the API, so that an edit need not wait for the kubelet.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: opensandbox-dataplane
resources:
  - ../pool
  - rbac.yaml
patches:
  - target: {kind: SandboxPool}
    path: watch.yaml
