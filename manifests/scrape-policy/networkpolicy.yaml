# Lets Prometheus in beside fast-sandbox's own NetworkPolicy, which admits only
# the Fastlet's ports. On its own it would shut every other port of these pods,
# the Fastlet's included, so apply it only where such a policy exists.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: egress-metrics
spec:
  podSelector:
    matchLabels: {app: sandbox-fastlet}
  policyTypes: [Ingress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
          podSelector:
            matchLabels: {app.kubernetes.io/name: prometheus}
      ports:
        - {protocol: TCP, port: 18081}
