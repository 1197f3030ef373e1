# For promtool. Each alert has to fire for a pod named "bad" or "bad2", and none for "good".
rule_files: [rules.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="fastlet-egress", pod="good"}', values: 1x30}
      - {series: 'up{job="fastlet-egress", pod="bad"}', values: 0x30}
      - {series: 'egress_enforcing{pod="good"}', values: 1x30}
      - {series: 'egress_enforcing{pod="bad"}', values: 0x30}
      - {series: 'egress_overlay_reload_failing{pod="good"}', values: 0x30}
      - {series: 'egress_overlay_reload_failing{pod="bad"}', values: 1x30}
      - {series: 'egress_overlay_configmap_watched{configmap="ns/a", pod="good"}', values: 1x10 0 1x20}
      - {series: 'egress_overlay_configmap_watched{configmap="ns/a", pod="bad"}', values: 0x30}
      - {series: 'egress_overlay_store_failing{pod="good"}', values: 0x30}
      - {series: 'egress_overlay_store_failing{pod="bad"}', values: 1x30}
      - {series: 'egress_nftables_updates_failed_total{operation="remove", pod="good"}', values: 0x5 1x25}
      - {series: 'egress_nftables_updates_failed_total{operation="remove", pod="bad"}', values: 0+1x30}
      - {series: 'egress_nftables_drift_total{pod="good"}', values: 0x30}
      - {series: 'egress_nftables_drift_total{pod="bad"}', values: 0x15 1x15}
      - {series: 'egress_subjects_degraded{pod="good"}', values: 0x30}
      - {series: 'egress_subjects_degraded{pod="bad"}', values: 1x30}
      - {series: 'egress_dns_upstream_up{upstream="a", pod="good"}', values: 1x30}
      - {series: 'egress_dns_upstream_up{upstream="a", pod="bad"}', values: 0x30}
      - {series: 'egress_blocked_packets_total{reason="spoof", pod="good"}', values: 0+1x30}
      - {series: 'egress_blocked_packets_total{reason="spoof", pod="bad"}', values: 0+60x30}
      - {series: 'egress_ca_expiry_timestamp_seconds{pod="good"}', values: 31536000x30}
      - {series: 'egress_ca_expiry_timestamp_seconds{pod="bad"}', values: 0x30}
      - {series: 'egress_ca_expiry_timestamp_seconds{pod="bad2"}', values: 86400x30}
      - {series: 'egress_vaults_degraded{pod="good"}', values: 0x30}
      - {series: 'egress_vaults_degraded{pod="bad"}', values: 1x30}
      - {series: 'egress_memory_usage_bytes{pod="good"}', values: 250000000x30}
      - {series: 'egress_memory_limit_bytes{pod="good"}', values: 536870912x30}
      - {series: 'egress_memory_usage_bytes{pod="bad"}', values: 250000000x30}
      - {series: 'egress_memory_limit_bytes{pod="bad"}', values: 268435456x30}
      - {series: 'egress_dns_upstream_up{upstream="b", pod="good"}', values: 0x30}
      - {series: 'egress_blocked_packets_total{reason="default_deny", pod="good"}', values: 0+9000x30}
      - {series: 'egress_policy_denied_total{pod="good"}', values: 0+9000x30}
      - {series: 'egress_overlay_info{namespace="alike", digest="1", pod="good"}', values: 1x30}
      - {series: 'egress_overlay_info{namespace="alike", digest="1", pod="good2"}', values: 1x30}
      - {series: 'egress_overlay_info{namespace="unlike", digest="1", pod="good3"}', values: 1x30}
      - {series: 'egress_overlay_info{namespace="unlike", digest="2", pod="bad"}', values: 1x30}
    promql_expr_test:
      - expr: count by (alertname, namespace, pod) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="EgressRulesDiffer", namespace="unlike"}', value: 1}
          - {labels: '{alertname="EgressDown", pod="bad"}', value: 1}
          - {labels: '{alertname="EgressNotEnforcing", pod="bad"}', value: 1}
          - {labels: '{alertname="EgressRulesNotLoaded", pod="bad"}', value: 1}
          - {labels: '{alertname="EgressConfigMapNotWatched", pod="bad"}', value: 1}
          - {labels: '{alertname="EgressRulesNotStored", pod="bad"}', value: 1}
          - {labels: '{alertname="EgressCommitsFailing", pod="bad"}', value: 1}
          - {labels: '{alertname="EgressTablesAltered", pod="bad"}', value: 1}
          - {labels: '{alertname="EgressSubjectsClosed", pod="bad"}', value: 1}
          - {labels: '{alertname="EgressResolversDown", pod="bad"}', value: 1}
          - {labels: '{alertname="EgressSpoofing", pod="bad"}', value: 1}
          - {labels: '{alertname="EgressCAUnusable", pod="bad"}', value: 1}
          - {labels: '{alertname="EgressCAExpiring", pod="bad2"}', value: 1}
          - {labels: '{alertname="EgressVaultsDegraded", pod="bad"}', value: 1}
          - {labels: '{alertname="EgressMemoryHigh", pod="bad"}', value: 1}
