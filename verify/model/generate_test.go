package model

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"

	"fastlet-egress/verify/lab"
)

// The world is small, so that rules, names and probes keep meeting.
var (
	hosts4 = addresses(lab.Web, lab.Web2, "203.0.113.130", lab.Other, lab.Cluster, lab.LinkLocal)
	hosts6 = addresses(lab.Web6, lab.Other6, "fd00:1::10")

	// A CNAME points only to a later name, so no chain loops.
	hostNames = []string{"a.test", "x.a.test", "y.x.a.test", "b.test", "x.b.test", "cdn.test", "e.cdn.test"}
	wildcards = []string{"*.a.test", "*.x.a.test", "*.b.test", "*.cdn.test"}
	starred   = []string{"x*.a.test", "*x.b.test", "f*1.a.test"}
	domains   = []string{".a.test", ".cdn.test"} // for rule files

	// Of these, "x" is a name under either search domain, and "e" under neither.
	searchDomains = []string{"a.test", "b.test"}
	shortNames    = []string{"x", "x", "y.x", "e"}

	narrowRanges = targets{
		"203.0.113.10/32", "203.0.113.11/32", "203.0.113.10/31", "203.0.113.0/25", "198.51.100.0/24", "10.96.0.10/32",
		"10.0.0.0/8", "169.254.0.0/16", "2001:db8:1::10/128", "fd00::/8",
	}
	wideRanges     = targets{"203.0.113.0/24", "203.0.113.0/24", "0.0.0.0/0", "2001:db8:1::/48", "::/0", lab.Resolver1 + "/32"}
	leasableRanges = targets{"10.96.0.0/16", "169.254.10.0/24", "fd00:1::/32"}

	tenantServers = addresses("198.51.100.53", "10.96.0.53")

	tcpPorts = []uint16{80, 80, 443, 443, 443, 8080, 8080, 8080, 25, 25, 853}
	// The ranges put the probes' ports in blocks of every size, and just outside one.
	rulePorts = [][]portRange{
		single(443), single(8080), single(80, 443), single(8080, 25), single(25, 80, 443, 1000, 2000),
		{{1024, 65535}}, {{26, 8079}}, {{16, 100}, {8080, 8081}},
	}
	udpPorts = []uint16{443, 443, lab.UDPPort, lab.UDPPort, lab.UDPPort, 853}
)

type dice struct {
	*rand.Rand
	overlays, freshNames int
}

func newDice(seed, stream uint64) *dice { return &dice{Rand: rand.New(rand.NewPCG(seed, stream))} }

func (d *dice) oneIn(n int) bool { return d.IntN(n) == 0 }

func pick[T any](d *dice, from []T) T { return from[d.IntN(len(from))] }

func some[T any](d *dice, most int, next func() T) []T {
	list := make([]T, d.IntN(most+1))
	for i := range list {
		list[i] = next()
	}
	return list
}

func (d *dice) pod(sidecar, proxy bool) *pod {
	p := &pod{sidecar: sidecar, proxy: proxy, zone: d.zone(), tenantZone: d.zone()}
	p.ca = d.oneIn(2)
	if d.oneIn(3) {
		p.doh = targets{lab.Web2 + "/32", lab.Other6 + "/128"}
	}
	return p
}

func (d *dice) zone() zone {
	z := zone{}
	for i, name := range slices.Concat(wildcards, hostNames) {
		later := hostNames[max(0, i+1-len(wildcards)):]
		if len(later) > 0 && d.oneIn(2) {
			z[name] = zoneEntry{alias: pick(d, later)}
		} else {
			z[name] = zoneEntry{addrs: slices.Compact([]netip.Addr{pick(d, hosts4), pick(d, hosts4), pick(d, hosts6)})}
		}
	}
	return z
}

func (d *dice) pattern() target {
	switch d.IntN(9) {
	case 0, 1, 2:
		return target(pick(d, wildcards))
	case 3:
		return target(pick(d, starred))
	}
	return target(pick(d, hostNames))
}

func (d *dice) addressRange() target {
	if d.oneIn(3) {
		return pick(d, wideRanges)
	}
	return pick(d, narrowRanges)
}

// name may be one that nobody has asked for yet, which no cache can hide from the upstream.
func (d *dice) name() string {
	if d.freshNames++; d.oneIn(5) {
		return fmt.Sprint("fresh", d.freshNames, pick(d, wildcards)[1:])
	}
	return pick(d, hostNames)
}

// spell writes a target in one of the ways that mean the same.
func (d *dice) spell(t target) string {
	prefix, isRange := t.prefix()
	switch text := string(t); {
	case !d.oneIn(3):
		return text
	case t.isName():
		return strings.ToUpper(text) + "."
	case isRange && prefix.IsSingleIP():
		return prefix.Addr().String()
	case isRange:
		return fmt.Sprint(prefix.Addr().Next(), "/", prefix.Bits())
	}
	return ""
}

func (d *dice) ruleFileEntry() target {
	switch {
	case d.oneIn(2):
		return pick(d, narrowRanges)
	case d.oneIn(8):
		return target(pick(d, domains))
	}
	return d.pattern()
}

func (d *dice) overlay() *overlay {
	d.overlays++
	o := d.withOtherKeys(overlay{deny: some(d, 1, d.ruleFileEntry), allow: some(d, 2, d.ruleFileEntry), revision: d.overlays, keepLeases: d.oneIn(4)})
	if d.oneIn(3) {
		o.portCap = pick(d, [][]portRange{single(80, 443), {{443, 8080}}, {{26, 8079}, {25, 25}}})
	}
	return o
}

// withOtherKeys edits the keys that drop no lease.
func (d *dice) withOtherKeys(o overlay) *overlay {
	d.overlays++
	o.feed, o.feedRevision = some(d, 1, d.ruleFileEntry), d.overlays
	o.leasable = some(d, 2, func() target { return pick(d, leasableRanges) })
	o.dropEstablished, o.reject = d.oneIn(3), d.oneIn(4)
	return &o
}

func (d *dice) edit(o *overlay) *overlay {
	if !d.oneIn(2) {
		return d.overlay()
	}
	next := d.withOtherKeys(*o)
	next.keepLeases = d.oneIn(4)
	return next
}

func (d *dice) policy() *subjectPolicy {
	switch kind := d.IntN(10); {
	case kind < 6:
		return d.openSandboxPolicy()
	case kind < 9:
		return d.allowOutPolicy()
	}
	return d.tenantPolicy()
}

func (d *dice) openSandboxPolicy() *subjectPolicy {
	actions := map[bool]string{true: "allow", false: "deny"}
	p := &subjectPolicy{defaultAllow: d.oneIn(3)}
	for range 1 + d.IntN(9) {
		r := rule{allow: d.oneIn(2), target: d.addressRange()}
		if d.oneIn(2) {
			r = rule{allow: !d.oneIn(4), target: d.pattern()}
		}
		if d.oneIn(3) && (r.allow || !r.target.isName()) {
			r.ports = pick(d, rulePorts)
			if !r.target.isName() && d.oneIn(4) {
				r.target = ""
			}
		}
		p.rules = append(p.rules, r)
	}
	if again := pick(d, p.rules); again.target.isName() && len(again.ports) > 0 {
		p.rules = append(p.rules, rule{allow: true, target: again.target, ports: pick(d, rulePorts)}) // for the ports to join
	}
	if d.oneIn(5) {
		p.rules = append(p.rules, rule{target: pick(d, wideRanges)}) // for the allows to carve holes in
	}
	if d.oneIn(3) {
		host := d.pattern()
		for range 1 + d.IntN(2) {
			p.rules = slices.Insert(p.rules, d.IntN(len(p.rules)/2+1), rule{allow: true, target: host, method: pick(d, []string{"GET", "POST"})})
		}
	}
	var written []map[string]any
	for _, r := range p.rules {
		fields := map[string]any{"action": actions[r.allow], "target": d.spell(r.target), "ports": r.ports}
		if r.method != "" {
			fields["http"] = []map[string][]string{{"methods": {r.method}}}
		}
		written = append(written, fields)
	}
	p.text = asJSON(map[string]any{"defaultAction": actions[p.defaultAllow], "egress": written})
	return p
}

func (d *dice) allowOutPolicy() *subjectPolicy {
	p := &subjectPolicy{dialect: allowOut, offline: d.oneIn(5)}
	list := func(allow bool, most int) []string {
		return some(d, most, func() string {
			t := d.pattern()
			if d.oneIn(3) {
				t = d.addressRange()
			}
			p.rules = append(p.rules, rule{allow: allow, target: t})
			if t.isName() && d.oneIn(5) {
				return string(t) + ":443"
			}
			return d.spell(t)
		})
	}
	allowed, denied := list(true, pick(d, []int{0, 5, 5})), list(false, 2)
	p.defaultAllow = len(allowed) == 0 && !p.offline
	p.text = asJSON(map[string]any{"allow_out": allowed, "deny_out": denied, "allow_internet_access": !p.offline})
	return p
}

func (d *dice) tenantPolicy() *subjectPolicy {
	public, internal := tenantServers[0], tenantServers[1]
	p := &subjectPolicy{dialect: tenant, servers: pick(d, [][]netip.Addr{nil, {public}, {public}, {internal}, {internal, public}})}
	ranges := some(d, 3, func() string {
		t := d.addressRange()
		p.rules = append(p.rules, rule{allow: true, target: t})
		return d.spell(t)
	})
	p.text = asJSON(map[string]any{"dns": texts(p.servers), "egress_ip": ranges})
	return p
}

// flow goes to one of the addresses, with or without a name.
func (d *dice) flow(addrs []netip.Addr) flow {
	addr := pick(d, addrs)
	if d.oneIn(4) {
		return flow{to: netip.AddrPortFrom(addr, pick(d, udpPorts))}
	}
	f := flow{tcp: true, to: netip.AddrPortFrom(addr, pick(d, tcpPorts))}
	if !d.oneIn(3) {
		f.name, f.form = pick(d, hostNames), pick(d, []form{plain, plain, plain, plain, clientHello, absoluteTarget})
	}
	return f
}

// anyFlow adds the flows that only the evaluator is asked about: the lab's servers
// answer no SSH banner on the web ports, and its pod has no search list.
func (d *dice) anyFlow(addrs []netip.Addr) flow {
	f := d.flow(addrs)
	switch {
	case !f.tcp || !d.oneIn(4):
	case f.name == "":
		f.form = sshBanner
	default:
		f.name = pick(d, shortNames)
	}
	return f
}
