apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: fastlet-egress
spec:
  # The rules stay in the node's kernel while a pod is replaced. The old pod must
  # go first, as both would want the same ports and tables.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxUnavailable: 1, maxSurge: 0}
  template:
    spec:
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      # Label the nodes that run the allocator. Elsewhere the pod would never be ready.
      nodeSelector:
        fastlet-egress/slots: "true"
      containers:
        - name: allocator
          $patch: delete
        - name: egress
          env:
            # Without this, all that the node forwards would be policed, other pods' traffic too.
            - name: OPENSANDBOX_EGRESS_SCOPE
              value: node
            - name: OPENSANDBOX_EGRESS_SLOT_INTERFACE
              value: fsb0
      volumes:
        # The sandboxes outlive this pod, so their records must too.
        - name: egress-state
          emptyDir: null
          hostPath:
            path: /var/lib/opensandbox-egress
            type: DirectoryOrCreate
