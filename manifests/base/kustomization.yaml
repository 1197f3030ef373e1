# The baseline rules. Every overlay includes them.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: opensandbox-dataplane
resources:
  - configmap.yaml
