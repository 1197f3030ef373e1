# Only for pods that another NetworkPolicy isolates already: see networkpolicy.yaml.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: opensandbox-dataplane
resources:
  - networkpolicy.yaml
