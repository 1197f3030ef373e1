# egress in the node's own network namespace, beside one allocator that runs there.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: opensandbox-dataplane
resources:
  - ../daemonset
patches:
  - path: host.yaml
