apiVersion: v1
kind: Pod
metadata:
  name: sandbox-with-egress
spec:
  initContainers:
    - name: egress
      env:
        - name: OPENSANDBOX_EGRESS_MITMPROXY_TRANSPARENT
          value: "true"
      volumeMounts:
        # egress puts its CA's certificate here. The key stays on the state volume.
        - name: egress-ca
          mountPath: /opt/opensandbox
  containers:
    - name: workload
      volumeMounts:
        - name: egress-ca
          mountPath: /opt/opensandbox
          readOnly: true
  volumes:
    - name: egress-ca
      emptyDir: {}
