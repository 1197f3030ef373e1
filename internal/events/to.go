package events

import (
	"net/netip"
	"slices"

	"fastlet-egress/internal/policy"
)

// To selects events and flows by where they went. The zero value selects all.
type To struct {
	target *policy.Target
	port   uint16 // zero for any
}

// ParseTo reads a name, a wildcard, an address or a range, with or without ":port". The empty text selects all.
func ParseTo(text string) (To, error) {
	if text == "" {
		return To{}, nil
	}
	target, port, err := policy.ParseTargetAndPort(text)
	return To{&target, port}, err
}

func (t To) matches(name policy.Name, addr netip.Addr, port uint16) bool {
	switch {
	case t.target == nil:
		return true
	case t.port != 0 && t.port != port:
		return false
	case t.target.IsName():
		return name != "" && t.target.Pattern.Covers(policy.Pattern{Name: name})
	}
	return t.target.Addrs.Contains(addr)
}

// matchesEvent takes a lookup for each address of its answer.
func (t To) matchesEvent(e *Event) bool {
	return t.matches(e.Name, e.Destination.Addr(), e.Destination.Port()) ||
		slices.ContainsFunc(e.Addrs, func(addr netip.Addr) bool { return t.matches("", addr, 0) })
}
