# Denials raise no alert: they are the firewall at work, and any sandbox can cause them.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: fastlet-egress
spec:
  groups:
    - name: fastlet-egress
      rules:
        - alert: EgressDown
          expr: up{job="fastlet-egress"} == 0
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: "egress in {{ $labels.pod }} cannot be scraped."
            description: If the process is down, its rules still hold, but its sandboxes have no DNS. Read its log, then check the NetworkPolicy.
        - alert: EgressNotEnforcing
          expr: egress_enforcing == 0
          for: 2m
          labels: {severity: critical}
          annotations:
            summary: "egress in {{ $labels.pod }} cannot bring the kernel up to date."
            description: The pod's log has the kernel's error. Recent changes may not be in force.
        - alert: EgressRulesNotLoaded
          expr: egress_overlay_reload_failing == 1
          for: 2m
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.pod }} does not enforce the published rules."
            description: The last accepted rules, if any, stay in force. Run egress check on the ConfigMap, or read the log.
        - alert: EgressRulesDiffer
          expr: count by (namespace, pool) (count by (namespace, pool, digest) (egress_overlay_info)) > 1
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: "Pods in {{ $labels.namespace }} enforce different rules."
            description: Query egress_overlay_info for the odd pods, and look for a subPath mount or a refused edit.
        - alert: EgressConfigMapNotWatched
          expr: egress_overlay_configmap_watched == 0
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.pod }} would miss an edit of {{ $labels.configmap }}."
            description: The ConfigMap is gone, RBAC forbids the watch, or the API server is out of reach. The log says which.
        - alert: EgressRulesNotStored
          expr: egress_overlay_store_failing == 1
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.pod }} has no stored copy of its rules."
            description: A restart would have nothing to fall back on. Check the state volume.
        - alert: EgressCommitsFailing
          expr: sum without (operation) (increase(egress_nftables_updates_failed_total[5m])) > 0
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: "The kernel keeps refusing changes in {{ $labels.pod }}."
            description: Bindings and lookups fail meanwhile. The log has the error.
        - alert: EgressTablesAltered
          expr: increase(egress_nftables_drift_total[15m]) > 0
          labels: {severity: warning}
          annotations:
            summary: "Something else changed the nftables rules in {{ $labels.pod }}."
            description: They were rebuilt. Look for another firewall manager in this network namespace.
        - alert: EgressSubjectsClosed
          expr: egress_subjects_degraded > 0
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: "Sandboxes in {{ $labels.pod }} are closed by a fault, not by their policy."
            description: Their stored policy is unreadable. Run egress subjects in the pod, and replace it.
        - alert: EgressResolversDown
          expr: max without (upstream) (egress_dns_upstream_up) == 0
          for: 2m
          labels: {severity: critical}
          annotations:
            summary: "No resolver answers {{ $labels.pod }}."
            description: Its sandboxes get SERVFAIL for names that are not cached.
        - alert: EgressSpoofing
          expr: increase(egress_blocked_packets_total{reason="spoof"}[10m]) > 100
          labels: {severity: info}
          annotations:
            summary: "A sandbox in {{ $labels.pod }} sends from addresses that are not its own."
            description: The packets were dropped.
        - alert: EgressCAUnusable
          expr: egress_ca_expiry_timestamp_seconds <= time()
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: "egress in {{ $labels.pod }} has no usable CA, so HTTPS gets no credentials."
            description: The status has the cause in mitmCaError. Mend the Secret and replace the pod.
        - alert: EgressCAExpiring
          expr: egress_ca_expiry_timestamp_seconds - time() > 0 < 30 * 24 * 3600
          labels: {severity: warning}
          annotations:
            summary: "The CA of egress in {{ $labels.pod }} expires in {{ $value | humanizeDuration }}."
            description: Put a new CA into the Secret, rebuild the templates and replace the pods.
        - alert: EgressVaultsDegraded
          expr: egress_vaults_degraded > 0
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: "A sandbox in {{ $labels.pod }} has a stored vault that is not in force."
            description: The status names it in degradedVaults. Write its vault again.
        - alert: EgressMemoryHigh
          expr: egress_memory_usage_bytes / egress_memory_limit_bytes > 0.9
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: "egress in {{ $labels.pod }} is near its memory limit."
            description: egress_memory_budget_bytes shows what holds the memory. Shorten the feeds, or raise the limit.
        - alert: EgressBudgetExhausted
          expr: increase(egress_memory_refusals_total{use!="events"}[5m]) > 0
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: "egress in {{ $labels.pod }} keeps refusing {{ $labels.use }} for lack of memory."
            description: egress status shows the budget. Find the sandbox that holds it, or raise the limit.
        - alert: EgressCredentialResolversFailing
          expr: >-
            sum without (outcome) (rate(egress_credential_resolutions_total{outcome!="resolved"}[5m]))
            / sum without (outcome) (rate(egress_credential_resolutions_total[5m])) > 0.5
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: "Most calls from {{ $labels.pod }} to credential resolvers fail."
            description: Requests that need an exchange credential are refused meanwhile. egress events has the errors.
        - alert: EgressRecordsLost
          expr: >-
            increase(egress_log_lines_dropped_total[5m]) > 0
            or increase(egress_flow_events_overflows_total[5m]) > 0
            or sum without (outcome) (increase(egress_webhook_alerts_total{outcome="failed"}[5m])) > 0
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: "egress in {{ $labels.pod }} keeps losing log lines, flow records or webhook alerts."
            description: Policies still hold. Check the log's reader, the container's CPU limit and the webhook's receiver.
        - alert: EgressAuditHits
          expr: sum by (namespace, pool) (increase(egress_audit_hits_total[15m])) > 0
          labels: {severity: info}
          annotations:
            summary: "An audit rule would deny traffic that sandboxes in {{ $labels.namespace }} use."
            description: The egress.would_deny lines name the rule and the sandboxes. Read them before you enforce the rule.
        - alert: EgressHeavyUpload
          expr: rate(egress_flow_bytes_total{direction="sent"}[5m]) > 50e6
          for: 15m
          labels: {severity: info}
          annotations:
            summary: "The sandboxes in {{ $labels.pod }} keep sending {{ $value | humanize }}B a second."
            description: egress flows shows who sends to whom. Set the threshold to suit your workloads.
