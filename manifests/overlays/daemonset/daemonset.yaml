# egress polices the network namespace that it runs in, so it cannot serve a
# pool's pods from here. Put your own allocator in this pod, and set both images.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: fastlet-egress
spec:
  selector:
    matchLabels: {app: fastlet-egress}
  # Replacing a pod ends its sandboxes, so you choose when.
  updateStrategy:
    type: OnDelete
  template:
    metadata:
      labels: {app: fastlet-egress}
    spec:
      automountServiceAccountToken: false
      nodeSelector:
        kubernetes.io/os: linux
      containers:
        # Makes the slots, and calls egress on 127.0.0.1:18080. Add the rights that it needs.
        - name: allocator
          image: fastlet
        - name: egress
          image: fastlet-egress
          env:
            - name: OPENSANDBOX_EGRESS_PROFILE
              value: fast-sandbox
            - name: OPENSANDBOX_EGRESS_MODE
              value: dns+nft
            - name: OPENSANDBOX_EGRESS_POLICY_DIR
              value: /var/lib/opensandbox-egress/policy
          ports:
            - name: egress-metrics
              containerPort: 18081
          # If egress cannot start, `kubectl describe pod` shows why.
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            # Kubernetes grants an added capability only to root.
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add: [NET_ADMIN]
            seccompProfile:
              type: RuntimeDefault
          resources:
            requests:
              cpu: 100m
              memory: 64Mi
            limits:
              cpu: 500m
              memory: 256Mi
          # Loading large feeds on half a core takes some seconds.
          startupProbe:
            httpGet: {path: /healthz, port: 18081}
            periodSeconds: 1
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: 18081}
            periodSeconds: 10
            timeoutSeconds: 3
          readinessProbe:
            httpGet: {path: /readyz, port: 18081}
            periodSeconds: 5
            timeoutSeconds: 3
          volumeMounts:
            # Mount the whole volume: the kubelet never updates a subPath mount.
            - name: egress-rules
              mountPath: /var/egress/rules
              readOnly: true
            - name: egress-state
              mountPath: /var/lib/opensandbox-egress
      volumes:
        # Not optional: a pod must not start without the rules, or lose them with the ConfigMap.
        - name: egress-rules
          configMap:
            name: egress-network-security-rules
        # Outlives a restart of the container, so policies and leases do too.
        - name: egress-state
          emptyDir: {}
