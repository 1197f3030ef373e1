# A custom resource's lists can be patched only by position, so each `test` checks a position first.
- {op: test, path: /spec/fastletTemplate/spec/containers/1/volumeMounts/0/name, value: egress-rules}
- {op: test, path: /spec/fastletTemplate/spec/volumes/1/name, value: egress-rules}
- op: add
  path: /spec/fastletTemplate/spec/containers/1/env/-
  value:
    name: OPENSANDBOX_EGRESS_RULES_CONFIGMAP
    value: opensandbox-dataplane/egress-network-security-rules
- op: add
  path: /spec/fastletTemplate/spec/containers/1/env/-
  value:
    name: OPENSANDBOX_EGRESS_KUBE_TOKEN_DIR
    value: /var/run/secrets/egress
# The pool controller turns the automatic token off, so we project our own, into egress alone.
- op: replace
  path: /spec/fastletTemplate/spec/containers/1/volumeMounts/0
  value:
    name: egress-token
    mountPath: /var/run/secrets/egress
    readOnly: true
- op: replace
  path: /spec/fastletTemplate/spec/volumes/1
  value:
    name: egress-token
    projected:
      sources:
        - serviceAccountToken:
            path: token
            expirationSeconds: 3600
        - configMap:
            name: kube-root-ca.crt
            items: [{key: ca.crt, path: ca.crt}]
# A new pod waits, closed, for the API server. A crash loop would only make it come back later.
- {op: replace, path: /spec/fastletTemplate/spec/containers/1/startupProbe/failureThreshold, value: 86400}
