package policy

import (
	"net/netip"
	"strings"
)

// AuditPrefix begins the name of each key that is reported and never enforced.
const AuditPrefix = "audit."

const auditedPortCap = AuditPrefix + "reachable.ports.cap"

// The Audit methods take something that is allowed. They return the place of the audit
// rule that would deny it once enforced, or "". Each asks the method that enforcement asks.

// AuditLookup is for a lookup that led through the CNAME targets via.
func (e Evaluator) AuditLookup(name Name, via []Name) string {
	if e.Overlay.Audit == nil {
		return ""
	}
	return auditedPlace(e.withAuditEnforced().LookupViaCNAMEs(name, via))
}

// AuditFlow is for a flow in the kernel. leased holds the names that have led the subject to its address.
func (e Evaluator) AuditFlow(f Flow, leased []Name) string {
	return e.audit(f, leased, func(then Evaluator, lease Lease) Verdict { return then.Flow(f, lease) })
}

// AuditRelay is for a connection through the proxy. leased is as for AuditFlow, of r.Destination.
func (e Evaluator) AuditRelay(r Relay, leased []Name) string {
	return e.audit(tcpFlow(r.Destination), leased, func(then Evaluator, lease Lease) Verdict { return then.Relay(r, lease) })
}

func (e Evaluator) audit(f Flow, leased []Name, judge func(then Evaluator, lease Lease) Verdict) string {
	if e.Overlay.Audit == nil {
		return ""
	}
	then := e.withAuditEnforced()
	lease, lostTo := then.leaseFromNames(leased, f.Addr)
	switch verdict := judge(then, lease); {
	case verdict.Allowed:
		return ""
	case verdict.Reason == ReasonDenyAlways:
		return auditedPlace(verdict)
	case verdict.Reason != ReasonPortCap:
		return lostTo
	case len(e.Overlay.PortCap) == 0 || e.Overlay.PortCap.Contains(f.Port):
		return auditedPortCap
	}
	return "" // the flow is older than the cap in force
}

// leaseFromNames returns what lookups of the names would earn addr, and an audit rule that denies one of them.
func (e Evaluator) leaseFromNames(names []Name, addr netip.Addr) (lease Lease, deniedBy string) {
	for _, name := range names {
		verdict := e.Lookup(name).Verdict
		lease = lease.Join(e.LeaseFor(verdict, addr))
		if deniedBy == "" {
			deniedBy = auditedPlace(verdict)
		}
	}
	return lease, deniedBy
}

func (e Evaluator) withAuditEnforced() Evaluator {
	e.Overlay = e.Overlay.Audit
	return e
}

func auditedPlace(verdict Verdict) string {
	if verdict.Reason == ReasonDenyAlways && strings.HasPrefix(verdict.Place.File, AuditPrefix) {
		return verdict.Rule()
	}
	return ""
}
