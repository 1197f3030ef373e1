package model

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"fastlet-egress/verify/lab"
)

// A target is a CIDR, a name or a wildcard, or empty for every address.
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
	suffix, wildcard := strings.CutPrefix(string(t), "*")
	return string(t) == name || wildcard && strings.HasSuffix(name, suffix)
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
	ports  []uint16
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
	deny, allow, leasable targets
	portCap               [][2]uint16
	dropEstablished       bool
	revision              int // makes the files differ from the last ones
}

func (o *overlay) files() lab.Rules {
	lines := func(list targets) (text string) {
		for _, t := range list {
			text += string(t) + "\n"
		}
		return text
	}
	// No probe goes to the revision's address.
	files := lab.Rules{
		lab.DenyAlways:     lines(o.deny) + fmt.Sprintf("198.19.%d.%d\n", o.revision/256, o.revision%256),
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
	return fmt.Sprintf("deny %v allow %v leasable %v cap %v drop %t", o.deny, o.allow, o.leasable, o.portCap, o.dropEstablished)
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
