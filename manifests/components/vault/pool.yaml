# A custom resource's lists can be patched only by position, so the `test` checks the position first.
- {op: test, path: /spec/fastletTemplate/spec/containers/1/name, value: egress}
- op: add
  path: /spec/fastletTemplate/spec/containers/1/env/-
  value:
    name: OPENSANDBOX_EGRESS_MITMPROXY_TRANSPARENT
    value: "true"
# On the state volume, so that vaults outlive a restart of the container and go into snapshots.
- op: add
  path: /spec/fastletTemplate/spec/containers/1/env/-
  value:
    name: OPENSANDBOX_EGRESS_VAULT_DIR
    value: /var/lib/opensandbox-egress/vault
- op: add
  path: /spec/fastletTemplate/spec/containers/1/env/-
  value:
    name: OPENSANDBOX_EGRESS_MITM_CA_SEED_DIR
    value: /var/egress/mitm-ca-seed
# The CA's key goes into egress alone.
- op: add
  path: /spec/fastletTemplate/spec/containers/1/volumeMounts/-
  value:
    name: mitm-ca-seed
    mountPath: /var/egress/mitm-ca-seed
    readOnly: true
- op: add
  path: /spec/fastletTemplate/spec/volumes/-
  value:
    name: mitm-ca-seed
    secret:
      secretName: egress-mitm-ca
      defaultMode: 0400
