apiVersion: v1
kind: ConfigMap
metadata:
  name: egress-network-security-rules
data:
  deny.always: |
    10.96.0.0/17
    169.254.169.254
  leasable.cidrs: |
    10.96.128.0/17
