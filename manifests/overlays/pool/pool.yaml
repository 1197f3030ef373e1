# A pool whose Fastlet pods run egress. Set both images to your own.
# Any edit of fastletTemplate replaces the pods; rules belong in the ConfigMap.
apiVersion: sandbox.fast.io/v1alpha2
kind: SandboxPool
metadata:
  name: egress-pool
  namespace: opensandbox-dataplane
spec:
  runtime: firecracker
  maxSandboxesPerPod: 5
  capacity:
    poolMin: 1
    poolMax: 4
    bufferMin: 1
    bufferMax: 2
  sandboxResources:
    cpu: "1"
    memory: 512Mi
    pids: 128
  # Only the Firecracker runtime takes this entry: see components/container-runtime.
  infraComponents:
    - name: egress
      delivery: host-process
      process:
        command: [/bin/egress]
        healthCheck:
          tcpConnect: {}
          timeoutSeconds: 10
      endpoint:
        protocol: HTTP
        port: 18080
  actionHandlers:
    - name: egress
      targetHTTPPort: 18080
      hooks: [sandbox.runtime-ready, sandbox.data-plane-ready]
  fastletTemplate:
    spec:
      serviceAccountName: fast-sandbox-fastlet
      containers:
        # The pool controller takes the first container for the Fastlet.
        - name: fastlet
          image: fastlet
          env:
            - name: FAST_SANDBOX_RUNTIME_AGENT_SOCKET
              value: /run/fast-sandbox/firecracker/runtime.sock
          volumeMounts:
            - name: firecracker-runtime
              mountPath: /run/fast-sandbox/firecracker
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
            # Snapshot files. The pool controller declares this volume.
            - name: firecracker-state
              mountPath: /var/lib/fast-sandbox/firecracker
      volumes:
        - name: firecracker-runtime
          hostPath:
            path: /run/fast-sandbox/firecracker
            type: DirectoryOrCreate
        # Not optional: a pod must not start without the rules, or lose them with the ConfigMap.
        - name: egress-rules
          configMap:
            name: egress-network-security-rules
        # Outlives a restart of the container, so policies and leases do too.
        - name: egress-state
          emptyDir: {}
