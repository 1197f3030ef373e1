package policy

import "net/netip"

// Use is something that a subject has done: a lookup, or a flow.
type Use struct {
	Name    Name // what was looked up, or the name that led to the flow's address, if any
	Flow    Flow // the zero value for a lookup
	Relayed bool // the flow went through the proxy
}

// Used judges a use as if the subject did it again: it looks the name up, and then connects.
func (e Evaluator) Used(u Use) Verdict {
	var name Verdict
	if u.Name != "" {
		name = e.Lookup(u.Name).Verdict
	}
	if !u.Flow.Addr.IsValid() {
		return name
	}
	lease := e.LeaseFor(name, u.Flow.Addr)
	verdict := e.Flow(u.Flow, lease)
	if u.Flow.TCP && e.Proxied() {
		r := Relay{Destination: netip.AddrPortFrom(u.Flow.Addr, u.Flow.Port), Peer: u.Flow.Addr, ByAddress: true}
		// What a flow in the kernel showed is unknown. Clients of the web ports show their host.
		if u.Name != "" && (IsWebPort(u.Flow.Port) || u.Relayed && !verdict.Allowed) {
			r.Name, r.ByName = u.Name, true
		}
		verdict = e.Relay(r, lease)
	}
	if !verdict.Allowed && verdict.Reason == ReasonDefault && u.Name != "" && !name.Allowed {
		return name // the cause of the missing lease
	}
	return verdict
}
