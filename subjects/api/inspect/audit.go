package inspect

import (
	"net/netip"

	"fastlet-egress/internal/policy"
)

// auditRule returns the audit rule that would deny an allowed flow, or "". It asks what the audit itself asks.
func (q *explainer) auditRule(e Explanation) string {
	if q.Name != "" {
		if rule := q.rules.AuditLookup(q.Name, q.via); rule != "" {
			return rule
		}
	}
	for _, path := range e.Paths {
		addrs := path.Addresses
		if len(addrs) == 0 {
			addrs = []netip.Addr{q.typicalPublicAddr()}
		}
		for _, addr := range addrs {
			if _, bypassed := q.bypass(addr); bypassed || !path.Allowed {
				continue
			}
			leased := q.Subject.Book.LeasedNames(q.rules, addr, q.now)
			if q.Name != "" {
				leased = append([]policy.Name{q.Name}, leased...)
			}
			if rule := q.rules.AuditFlow(q.flow(addr), leased); rule != "" {
				return rule
			}
		}
	}
	return ""
}
