apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: egress-rules-watcher
rules:
  # List here every name in OPENSANDBOX_EGRESS_RULES_CONFIGMAP.
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [egress-network-security-rules]
    verbs: [list, watch]
  # For the Warning on a refused edit. RBAC cannot limit a create by name.
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: egress-rules-watcher
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: egress-rules-watcher
subjects:
  # The account that the pool's template names.
  - kind: ServiceAccount
    name: fast-sandbox-fastlet
    namespace: opensandbox-dataplane
