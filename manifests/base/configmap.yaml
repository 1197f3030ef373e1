# The operator's rules. They outrank every sandbox's own policy, and an edit
# takes effect in running pods. To remove rules, empty the keys: if the ConfigMap
# is deleted, running pods keep their rules and new pods cannot start.
apiVersion: v1
kind: ConfigMap
metadata:
  name: egress-network-security-rules
  namespace: opensandbox-dataplane
data:
  deny.always: |
    # The cluster. Add your Pod, Service and node ranges if they lie elsewhere,
    # and the LoadBalancer and external addresses of internal Services.
    10.0.0.0/8
    # The slots. Keep this in step with FAST_SANDBOX_NETWORK_CIDR.
    172.30.0.0/24
    # The cloud's metadata service.
    169.254.169.254/32
  allow.always: |
    # Open to every sandbox, whatever its policy.
    example.com
  reachable.ports.cap: |
    # The only TCP ports that any sandbox can reach.
    53
    80
    443
