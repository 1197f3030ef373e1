package model

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"fastlet-egress/verify/lab"
)

// A target is a CIDR, a name or a pattern of names, or empty for every address.
type target string

func (t target) prefix() (netip.Prefix, bool) {
	prefix, err := netip.ParsePrefix(string(t))
	return prefix, err == nil
}

func (t target) isName() bool { return t != "" && !strings.Contains(string(t), "/") }

func (t target) covers(addr netip.Addr) bool {
	prefix, _ := t.prefix()
	return t == "" || prefix.Contains(addr)
}

func (t target) names(name string) bool {
	before, after, star := strings.Cut(string(t), "*")
	switch {
	case strings.HasPrefix(before, "."): // in rule files, the name and all below it
		return strings.HasSuffix("."+name, before)
	case !star:
		return before == name
	case before == "" && strings.HasPrefix(after, "."):
		return strings.HasSuffix(name, after)
	}
	rest, begins := strings.CutPrefix(name, before)
	within, ends := strings.CutSuffix(rest, after)
	return begins && ends && !strings.Contains(within, ".")
}

// bits is how narrow an address target is.
func (t target) bits() int {
	prefix, _ := t.prefix()
	return max(0, prefix.Bits())
}

type targets []target

func (l targets) cover(addr netip.Addr) bool {
	return slices.ContainsFunc(l, func(t target) bool { return t.covers(addr) })
}

func (l targets) name(name string) bool {
	return slices.ContainsFunc(l, func(t target) bool { return t.names(name) })
}

type rule struct {
	allow  bool
	target target
	ports  []portRange
	method string // makes it an HTTP rule, which allows requests with this method
}

// portRange is its lowest and its highest port.
type portRange [2]uint16

func (p portRange) MarshalJSON() ([]byte, error) {
	if p[0] == p[1] {
		return json.Marshal(p[0])
	}
	return json.Marshal(fmt.Sprint(p[0], "-", p[1]))
}

func single(ports ...uint16) (ranges []portRange) {
	for _, port := range ports {
		ranges = append(ranges, portRange{port, port})
	}
	return ranges
}

func within(ranges []portRange, port uint16) bool {
	return slices.ContainsFunc(ranges, func(p portRange) bool { return p[0] <= port && port <= p[1] })
}

type dialect int

const (
	openSandbox dialect = iota
	allowOut
	tenant
)

// subjectPolicy is what a policy means, beside the text that the product gets.
type subjectPolicy struct {
	text string

	dialect      dialect
	defaultAllow bool
	rules        []rule
	offline      bool
	servers      []netip.Addr
}

var denyAll = &subjectPolicy{text: "{}"}

type overlay struct {
	// An edit of these drops the leases.
	deny, allow targets
	portCap     []portRange
	revision    int // makes deny.always differ from the last one

	feed, leasable                      targets
	dropEstablished, keepLeases, reject bool
	feedRevision                        int
}

func (o *overlay) denied() targets { return slices.Concat(o.deny, o.feed) }

// dropsLeases is for the reload from previous to o.
func (o *overlay) dropsLeases(previous *overlay) bool {
	return o.revision != previous.revision && !o.keepLeases
}

func (o *overlay) files() lab.Rules {
	lines := func(list targets) (text string) {
		for _, t := range list {
			text += string(t) + "\n"
		}
		return text
	}
	// No probe goes to a revision's address.
	address := func(revision int) string { return fmt.Sprintf("198.19.%d.%d\n", revision/256, revision%256) }
	files := lab.Rules{
		lab.DenyAlways:     lines(o.deny) + address(o.revision),
		"deny.always.feed": lines(o.feed) + address(o.feedRevision),
		"keep.leases":      fmt.Sprint(o.keepLeases),
		"deny.action":      map[bool]string{false: "drop", true: "reject"}[o.reject],
		lab.AllowAlways:    lines(o.allow),
		"leasable.cidrs":   lines(o.leasable),
		"drop.established": fmt.Sprint(o.dropEstablished),
	}
	for _, ports := range o.portCap {
		files[lab.PortCap] += fmt.Sprintf("%d-%d\n", ports[0], ports[1])
	}
	return files
}

func (o *overlay) String() string {
	return fmt.Sprintf("revision %d: deny %v allow %v cap %v; feed %v leasable %v drop %t keep %t reject %t",
		o.revision, o.deny, o.allow, o.portCap, o.feed, o.leasable, o.dropEstablished, o.keepLeases, o.reject)
}

// A zone maps names and wildcards to a CNAME target or to addresses.
type zone map[string]zoneEntry

type zoneEntry struct {
	alias string
	addrs []netip.Addr
}

func (e zoneEntry) String() string { return e.alias + strings.Join(texts(e.addrs), ",") }

func (z zone) resolve(name string, ipv6 bool) (via []string, addrs []netip.Addr) {
	entry, found := z[name]
	if _, parent, _ := strings.Cut(name, "."); !found {
		entry = z["*."+parent]
	}
	for ; entry.alias != ""; entry = z[entry.alias] {
		via = append(via, entry.alias)
	}
	return via, slices.DeleteFunc(slices.Clone(entry.addrs), func(addr netip.Addr) bool { return addr.Is6() != ipv6 })
}

// publish gives every record the longest TTL, so that no lease ends during a run.
func (z zone) publish(to *lab.Zone) *lab.Zone {
	for name, entry := range z {
		if entry.alias != "" {
			to.Set(name, fmt.Sprintf("%s. 300 CNAME %s.", name, entry.alias))
		} else {
			to.AddTTL(name, 300, texts(entry.addrs)...)
		}
	}
	return to
}

func texts(addrs []netip.Addr) []string {
	list := make([]string, len(addrs))
	for i, addr := range addrs {
		list[i] = addr.String()
	}
	return list
}

func asJSON(value any) string {
	data, err := json.Marshal(value)
	if err != nil {
		panic(err)
	}
	return string(data)
}
