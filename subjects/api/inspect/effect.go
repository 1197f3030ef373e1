package inspect

import (
	"context"
	"fmt"
	"iter"
	"net/netip"
	"slices"
	"strings"
	"time"

	"go4.org/netipx"

	"fastlet-egress/internal/policy"
	"fastlet-egress/subjects"
	"fastlet-egress/subjects/leases"
)

const (
	maxExceptions = 10

	// maxSamples bounds the hosts, and the ports, that are tried for one amendment.
	maxSamples = 64

	// effectTimeout is for the lookup of an amended name. The change has been made by then, and its reply should not wait long.
	effectTimeout = 3 * time.Second
)

// Effect says how far an amendment holds, now that the policy has it.
type Effect struct {
	// Holds is false if other rules win for all of the target.
	Holds bool `json:"holds"`

	// Exceptions are the first few rules that still win, for the target or a part of it.
	Exceptions []Exception `json:"exceptions,omitempty"`
	Notes      []string    `json:"notes,omitempty"`
}

// Exception is a rule that gives the opposite of what an amendment asked for.
type Exception struct {
	Target string `json:"target"` // one destination for which it does so
	Decision
}

// sample is a part of an amendment's target, with a host that stands for the part.
type sample struct {
	part string
	host Target
}

// effectOf explains some flows within an amendment's target, one for each rule that might decide there.
func (c Case) effectOf(ctx context.Context, a policy.Amendment) (effect Effect) {
	ctx, cancel := context.WithTimeout(ctx, effectTimeout)
	defer cancel()
	c.Subject.State, c.Subject.Book = subjects.Active, leases.NewBook(0)
	rules, wanted, oneHost := c.Subject.Rules, a.Action == policy.Allow, isOneHost(a.Target)
	if !oneHost || !wanted && len(a.Ports) == 0 {
		c.Resolve = nil
	}
	q, ports := c.explainer(), samplePorts(rules, a)
	for _, s := range sampleHosts(rules, a.Target) {
		for _, port := range ports {
			target, part := s.host, s.part
			target.Protocol, target.Port, target.TLS = ICMP, port, port != policy.PortHTTP
			if port != 0 {
				target.Protocol, part = TCP, fmt.Sprintf("%s on port %d", part, port)
			}
			e := q.explain(ctx, target)
			if e.Error != "" {
				effect.Notes = append(effect.Notes, e.Error)
				q.Resolve = nil
				e = q.explain(ctx, target)
			}
			if !e.Allowed && e.Rule == policy.ReasonDefault.String() && len(q.lookup.Ports) > 0 && !q.lookup.Ports.Contains(port) {
				e.Rule = q.lookup.Rule() // it matches the name first, and has other ports
			}
			known := slices.ContainsFunc(effect.Exceptions, func(x Exception) bool { return x.Rule == e.Rule })
			switch {
			case e.Allowed == wanted:
				effect.Holds = true
			case !known && len(effect.Exceptions) < maxExceptions:
				e.Command = q.command(ctx, e)
				effect.Exceptions = append(effect.Exceptions, Exception{part, e.Decision})
			}
		}
	}
	if !wanted && a.Target.IsName() && rules.Policy.DefaultAllow() && rules.Policy.Dialect() == policy.OpenSandbox {
		effect.Notes = append(effect.Notes, "denying a name closes no address, so under default allow a client that knows the address still connects")
	}
	return effect
}

func isOneHost(t policy.Target) bool {
	if t.IsName() {
		return !t.Pattern.Wildcard && !t.Pattern.HasStar()
	}
	return t.Addrs.From() == t.Addrs.To()
}

// samplePorts returns the first port that was asked for, and the first of each other rule within those ports.
// Port 0 stands for the traffic that no rule with ports matches.
func samplePorts(rules policy.Evaluator, a policy.Amendment) (ports []uint16) {
	asked := a.Ports
	var others []policy.Ports
	if len(asked) == 0 {
		ports, asked = []uint16{0}, policy.Ports{}.Complement()
	} else {
		ports = []uint16{asked[0].Low, asked[0].High}
	}
	if limit := rules.Overlay.PortCap; len(limit) > 0 && a.Action == policy.Allow {
		others = append(others, limit, limit.Complement())
	}
	for _, rule := range rules.Policy.Rules() {
		if rule.Allow != (a.Action == policy.Allow) {
			others = append(others, rule.Ports)
		}
	}
	for _, other := range others {
		if both := asked.Intersect(other); len(both) > 0 {
			ports = append(ports, both[0].Low)
		}
	}
	slices.Sort(ports)
	ports = slices.Compact(ports)
	return ports[:min(len(ports), maxSamples)]
}

// sampleHosts returns the target itself, and the targets within it of the policy's rules and the operator's.
func sampleHosts(rules policy.Evaluator, whole policy.Target) []sample {
	samples := []sample{{whole.String(), standIn(whole)}}
	if isOneHost(whole) {
		return samples
	}
	add := func(part policy.Target) (more bool) {
		if part != whole && whole.Covers(part) {
			samples = append(samples, sample{part.String(), standIn(part)})
		}
		return len(samples) < maxSamples
	}
	for _, rule := range rules.Policy.Rules() {
		if !add(rule.Target) {
			return samples
		}
	}
	for _, list := range []*policy.List{&rules.Overlay.Allow, &rules.Overlay.Deny} {
		for part := range targetsNear(list, whole) {
			if !add(part) {
				return samples
			}
		}
	}
	return samples
}

// targetsNear yields at least the list's targets that lie within whole.
func targetsNear(list *policy.List, whole policy.Target) iter.Seq[policy.Target] {
	return func(yield func(policy.Target) bool) {
		if !whole.IsName() {
			for addrs := range list.Overlapping(whole.Addrs) {
				if !yield(policy.Target{Addrs: addrs}) {
					return
				}
			}
			return
		}
		for pattern := range list.Patterns() {
			if !yield(policy.Target{Pattern: pattern}) {
				return
			}
		}
	}
}

// standIn returns a host that the target matches, and that a narrower rule is unlikely to match.
func standIn(t policy.Target) Target {
	const unlisted = "-any-"
	if !t.IsName() {
		return Target{Addr: insideOf(t.Addrs)}
	}
	name := strings.Replace(t.Pattern.String(), "*", unlisted, 1)
	return Target{Name: policy.Name(name), Absolute: true}
}

// insideOf avoids the ends of a CIDR, where the special addresses are.
func insideOf(addrs netipx.IPRange) netip.Addr {
	from, to := addrs.From().AsSlice(), addrs.To().AsSlice()
	for i := range from {
		from[i] |= to[i] & 0x4d
	}
	if addr, _ := netip.AddrFromSlice(from); addrs.Contains(addr) {
		return addr
	}
	return addrs.From()
}
