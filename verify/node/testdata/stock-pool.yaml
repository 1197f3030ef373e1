# A pool with the settings, rights, limits and mounts that OpenSandbox gives its own egress. Only the images are ours.
apiVersion: sandbox.fast.io/v1alpha2
kind: SandboxPool
metadata: {name: stock-pool, namespace: opensandbox-dataplane}
spec:
  runtime: firecracker
  capacity: {poolMin: 1, poolMax: 1, bufferMin: 0, bufferMax: 0}
  fastletTemplate:
    spec:
      containers:
        - {name: fastlet, image: "registry.example/fastlet:1"}
        - name: egress
          image: registry.example/fastlet-egress:1
          env:
            - {name: OPENSANDBOX_EGRESS_PROFILE, value: fast-sandbox}
            - {name: OPENSANDBOX_EGRESS_MODE, value: dns+nft}
            - {name: OPENSANDBOX_EGRESS_POLICY_DIR, value: /var/lib/opensandbox-egress/policy}
            - {name: OPENSANDBOX_EGRESS_VAULT_DIR, value: /var/lib/opensandbox-egress/vault}
            - {name: OPENSANDBOX_EGRESS_MITMPROXY_TRANSPARENT, value: "true"}
            - {name: OPENSANDBOX_EGRESS_MITM_CA_SEED_DIR, value: /var/egress/mitm-ca-seed}
            - {name: OPENSANDBOX_EGRESS_MITMPROXY_UPSTREAM_EXTRA_CA, value: /var/egress/mitm-ca-seed/tls.crt}
          securityContext: {capabilities: {add: [NET_ADMIN, NET_RAW]}}
          resources: {requests: {cpu: 100m, memory: 64Mi}, limits: {cpu: 500m, memory: 256Mi}}
          volumeMounts:
            - {name: rules, mountPath: /var/egress/rules, readOnly: true}
            - {name: state, mountPath: /var/lib/opensandbox-egress}
            - {name: firecracker-state, mountPath: /var/lib/fast-sandbox/firecracker}
            - {name: seed, mountPath: /var/egress/mitm-ca-seed, readOnly: true}
      volumes:
        - {name: rules, configMap: {name: egress-network-security-rules, optional: true}}
        - {name: state, emptyDir: {}}
        - {name: seed, secret: {secretName: egress-mitm-ca}}
