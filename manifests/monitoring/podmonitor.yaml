apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: fastlet-egress
spec:
  selector:
    matchExpressions:
      - {key: app, operator: In, values: [sandbox-fastlet, fastlet-egress]}
  podMetricsEndpoints:
    - port: egress-metrics
      interval: 30s
      relabelings:
        # The alerts and the dashboard select on this job.
        - {action: replace, targetLabel: job, replacement: fastlet-egress}
        - {action: replace, targetLabel: pool, sourceLabels: [__meta_kubernetes_pod_label_fast_sandbox_io_pool]}
