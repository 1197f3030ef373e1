# One pod on each node, holding both the slot allocator and egress.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: opensandbox-dataplane
resources:
  - ../../base
  - daemonset.yaml
