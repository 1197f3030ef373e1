package lint

import (
	"fastlet-egress/internal/policy"
	"fastlet-egress/overlay"
)

// adviseOnAudit warns of audit rules that can report nothing, and of what they would break once enforced.
func (r *Result) adviseOnAudit(files []overlay.FileReport) {
	now, then := r.Overlay, r.Overlay.Audit
	if then == nil {
		return
	}
	allowed := patternsOf(&now.Allow, nil)
	for addrs, place := range now.Allow.Spans() {
		allowed = append(allowed, policy.RuleSummary{Place: place, Target: policy.Target{Addrs: addrs}})
	}
	for _, rule := range allowed {
		if advice := shadowed(rule.Target, &then.Deny); advice != "" && shadowed(rule.Target, &now.Deny) == "" {
			r.warn(rule.Place.File, rule.Place.Number, "once the audit keys are enforced, %s", advice)
		}
	}

	audited := func(p policy.Pattern, at policy.Place) bool {
		return at.File == overlay.KeyAuditDeny && hasApex(policy.Target{Pattern: p})
	}
	for _, rule := range patternsOf(&then.Deny, audited) {
		if _, denied := then.Deny.MatchName(rule.Target.Pattern.Name); !denied {
			r.warn(rule.Place.File, rule.Place.Number, "%s", lacksApex(rule.Target))
		}
	}

	for _, file := range files {
		if file.Key == overlay.KeyAuditPortCap && file.Ports > 0 && len(now.PortCap) > 0 && len(now.PortCap.Without(then.PortCap)) == 0 {
			r.warn(file.Key, 0, "holds every port of %s, so it can report nothing", overlay.KeyPortCap)
		}
	}
}
