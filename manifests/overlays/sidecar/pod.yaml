# Needs Kubernetes 1.29 or later, and the Secret egress-token: see "Pod sandboxes" in docs/deployment.md.
apiVersion: v1
kind: Pod
metadata:
  name: sandbox-with-egress
spec:
  automountServiceAccountToken: false
  initContainers:
    # As a native sidecar with a startup probe, it enforces before the workload starts.
    - name: egress
      image: fastlet-egress
      restartPolicy: Always
      env:
        - name: OPENSANDBOX_EGRESS_PROFILE
          value: sidecar
        - name: OPENSANDBOX_EGRESS_MODE
          value: dns+nft
        - name: OPENSANDBOX_EGRESS_RULES
          value: '{"defaultAction":"deny","egress":[{"action":"allow","target":"pypi.org"},{"action":"allow","target":"files.pythonhosted.org"}]}'
        # Keeps a change made through the API across a restart of this container.
        - name: OPENSANDBOX_EGRESS_POLICY_FILE
          value: /var/lib/opensandbox-egress/policy.json
        # The workload shares our ports. Without a token it could rewrite its own policy.
        - name: OPENSANDBOX_EGRESS_TOKEN
          valueFrom:
            secretKeyRef: {name: egress-token, key: token}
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
          cpu: 25m
          memory: 48Mi
        limits:
          cpu: 500m
          memory: 256Mi
      startupProbe:
        httpGet: {path: /healthz, port: 18080}
        periodSeconds: 1
        failureThreshold: 60
      livenessProbe:
        httpGet: {path: /healthz, port: 18080}
        periodSeconds: 10
        timeoutSeconds: 3
      volumeMounts:
        # Mount the whole volume: the kubelet never updates a subPath mount.
        - name: egress-rules
          mountPath: /var/egress/rules
          readOnly: true
        - name: egress-state
          mountPath: /var/lib/opensandbox-egress
  containers:
    - name: workload
      image: workload
      securityContext:
        allowPrivilegeEscalation: false
        # NET_ADMIN could rewrite the rules. NET_RAW could send past them on a
        # packet socket, or set the mark that egress's own sockets are known by.
        capabilities:
          drop: [NET_ADMIN, NET_RAW]
        seccompProfile:
          type: RuntimeDefault
  volumes:
    - name: egress-rules
      configMap:
        name: egress-network-security-rules
    - name: egress-state
      emptyDir: {}
