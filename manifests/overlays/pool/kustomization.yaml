# A pool that mounts the rules.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: opensandbox-dataplane
resources:
  - ../../base
  - serviceaccount.yaml
  - pool.yaml
