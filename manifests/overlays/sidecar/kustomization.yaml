# A pod sandbox with its own egress.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: opensandbox-dataplane
resources:
  - ../../base
  - pod.yaml
