package model

import (
	"fmt"
	"math"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"fastlet-egress/internal/policy"
	"fastlet-egress/verify/lab"
)

// compile builds the product's evaluator from the text that the daemon gets.
func compile(r reference) policy.Evaluator {
	list := func(from targets) policy.List {
		var builder policy.ListBuilder
		for i, text := range from {
			forms := []string{string(text)}
			if apex, isDomain := strings.CutPrefix(string(text), "."); isDomain {
				forms = []string{apex, "*." + apex} // TestModel shows that the daemon reads it so
			}
			for _, form := range forms {
				parsed, err := policy.ParseTarget(form)
				if err != nil {
					panic(err)
				}
				builder.Add(parsed, "list", i+1)
			}
		}
		return builder.List()
	}
	e := policy.Evaluator{
		Pod: &policy.Pod{
			Sidecar: r.sidecar, Proxy: r.proxy, BlockDoH: len(r.doh) > 0, DoHServers: list(r.doh),
			SearchDomains: asNames(r.search), Interception: policy.Interception{Enabled: r.ca, HasCA: r.ca},
			Resolvers: addresses(lab.Resolver1), Addrs: r.ownAddresses(), SlotNets: []netip.Prefix{netip.MustParsePrefix(slotRange)},
		},
		Overlay: &policy.Overlay{Deny: list(r.overlay.denied()), Allow: list(r.overlay.allow), Leasable: list(r.overlay.leasable)},
		Policy:  policy.MustParse(r.policy.text),
	}
	for _, ports := range r.overlay.portCap {
		e.Overlay.PortCap = policy.MergePorts(append(e.Overlay.PortCap, policy.PortRange{Low: ports[0], High: ports[1]})...)
	}
	return e
}

func asNames(via []string) (names []policy.Name) {
	for _, name := range via {
		names = append(names, policy.Name(name))
	}
	return names
}

// compiledLease is what the evaluator says that the book earns an address, and through which names.
func compiledLease(e policy.Evaluator, b book, addr netip.Addr) (held policy.Lease, names []policy.Name) {
	for _, c := range b {
		if !c.live() || c.addr != addr {
			continue
		}
		name := e.LookupViaCNAMEs(policy.Name(c.name), asNames(c.via))
		held = held.Join(e.LeaseFor(name, addr))
		name.HTTPOnly = false // a name with HTTP rules is listed too
		if earned := e.LeaseFor(name, addr); earned.Always || earned.Open || len(earned.Ports) > 0 {
			names = append(names, policy.Name(c.name))
		}
	}
	return held, names
}

// compiledVerdict asks the evaluator what the kernel and the proxy would.
func compiledVerdict(e policy.Evaluator, z zone, b book, blocked bool, f flow) verdict {
	held, leasedNames := compiledLease(e, b, f.to.Addr())
	held.Blocked = blocked
	kernel := func(held policy.Lease) policy.Verdict {
		return e.Flow(policy.Flow{Addr: f.to.Addr(), TCP: f.tcp, Port: f.to.Port()}, held)
	}
	direct := verdict{outcome: lab.Passes, peers: []netip.Addr{f.to.Addr()}}
	if !f.tcp || !e.Proxied() {
		if v := kernel(held); !v.Allowed {
			return verdict{outcome: lab.Dropped, by: v.Rule()}
		}
		return direct
	}
	if v := kernel(policy.Lease{Always: held.Always}); !v.Allowed && v.Reason != policy.ReasonDefault {
		return verdict{outcome: lab.Dropped, by: v.Rule()}
	}
	relay := policy.Relay{
		Destination: f.to, Name: e.FullName(policy.Name(f.name), f.to.Addr(), leasedNames),
		Preamble: map[form]policy.Preamble{absoluteTarget: policy.ProxyRequest, sshBanner: policy.Greeting}[f.form],
	}
	if f.name != "" {
		relay.Protocol = map[form]policy.Protocol{plain: policy.HTTP1, absoluteTarget: policy.HTTP1, clientHello: policy.TLS}[f.form]
	}
	route := e.Route(relay, held)
	request, governed := e.Request(policy.Request{Host: relay.Name, Port: f.to.Port(), Method: "GET", Path: "/"})
	switch {
	case !route.Allowed:
		return reset(route.Rule())
	case route.Read && governed && !request.Allowed:
		return reset(request.Cause.Error())
	case !route.ByName:
		return direct
	}
	via, answers := z.resolve(string(relay.Name), f.to.Addr().Is6())
	relay.Via, relay.ByName = asNames(via), true
	if !f.web() && e.Connection(f.to, "", held).Allowed {
		relay.ByName, relay.ByAddress, answers = slices.Contains(answers, f.to.Addr()), true, direct.peers
	}
	answers = slices.DeleteFunc(answers, func(answer netip.Addr) bool {
		relay.Peer = answer
		return !e.Relay(relay, held).Allowed
	})
	if len(answers) == 0 {
		return reset("no answer left")
	}
	return verdict{outcome: lab.Passes, peers: answers}
}

// checkCompiled compares the evaluator with the reference, on every name and on the flows.
func checkCompiled(r reference, b book, flows []flow) error {
	e := compile(r)
	for _, name := range hostNames {
		via, _ := r.zone.resolve(name, false)
		if got, want := e.LookupViaCNAMEs(policy.Name(name), asNames(via)), r.through(r.question(name), via); got.Allowed != want.allowed {
			return fmt.Errorf("%s via %v: the evaluator says %s, want %+v", name, via, got, want)
		}
		if got := e.DeniesAddressesOf(policy.Name(name)); got != slices.Contains(r.blockedNames(), name) {
			return fmt.Errorf("%s: the evaluator says that its addresses are closed: %t", name, got)
		}
	}
	for _, f := range flows {
		held := b.lease(r, f, math.MaxInt)
		held.blocked = r.closes(f.to.Addr())
		full := f
		full.name = b.fullName(r, f)
		if got, want := compiledVerdict(e, r.zone, b, held.blocked, f), r.newFlow(full, held); !got.agrees(want) {
			return fmt.Errorf("%s with %+v: the evaluator says %s, want %s", f, held, got, want)
		}
	}
	return nil
}

// closes reports whether an address is one of a deny_out name.
func (r reference) closes(addr netip.Addr) bool {
	return slices.ContainsFunc(r.blockedNames(), func(name string) bool {
		_, closed := r.zone.resolve(name, addr.Is6())
		return slices.Contains(closed, addr)
	})
}

// eachCase gives check random rules, a book and flows. With no packets to wait
// for, this covers far more policies than TestModel can.
func eachCase(t *testing.T, check func(reference, book, []flow) error) {
	for _, seed := range seeds(t, 1000, 100_000) {
		d := newDice(seed, 0)
		r := reference{d.pod(true, d.oneIn(2)), d.overlay(), d.policy()}
		r.search = searchDomains
		var b book
		for range 6 {
			_, earned := b.lookUp(r, d.name(), d.oneIn(4))
			b = b.with(earned)
		}
		addrs := slices.Concat(hosts4, hosts6)
		for _, c := range b {
			if c.addr.IsValid() {
				addrs = append(addrs, c.addr)
			}
		}
		flows := make([]flow, 40)
		for i := range flows {
			flows[i] = d.anyFlow(addrs)
		}
		if err := check(r, b, flows); err != nil {
			t.Fatalf("MODEL_SEED=%d: %v\npolicy %s\noverlay %s\n%s\nbook %v", seed, err, r.policy.text, r.overlay, r.pod, b)
		}
	}
}

func TestEvaluator(t *testing.T) {
	t.Parallel()
	eachCase(t, checkCompiled)
}
