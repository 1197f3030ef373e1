package policy

import (
	"errors"
	"fmt"
	"net/netip"
	"strconv"
	"strings"

	"go4.org/netipx"
)

// Target is what a rule points at: addresses or a name pattern, never both.
type Target struct {
	Addrs   netipx.IPRange
	Pattern Pattern
}

// IsName reports whether the target is a name pattern.
func (t Target) IsName() bool { return !t.Addrs.IsValid() }

func (t Target) String() string {
	if t.IsName() {
		return t.Pattern.String()
	}
	if t.Addrs.From() == t.Addrs.To() {
		return t.Addrs.From().String()
	}
	if prefix, ok := t.Addrs.Prefix(); ok {
		return prefix.String()
	}
	return t.Addrs.String()
}

// ParseTarget reads an address, a CIDR (host bits are ignored), an "a-b" range
// of addresses, a name or "*.name". The error quotes the text.
func ParseTarget(text string) (Target, error) {
	target, err := parseTarget(text)
	if err != nil {
		return Target{}, fmt.Errorf("%s: %w", Quote(text), err)
	}
	return target, nil
}

// ParseTargetAndPort is ParseTarget for a text that may end in ":port". Without one, the port is zero.
func ParseTargetAndPort(text string) (Target, uint16, error) {
	host, port, _ := cutPort(text)
	target, err := ParseTarget(host)
	return target, port, err
}

func parseTarget(text string) (Target, error) {
	if strings.Contains(text, "://") {
		return Target{}, errors.New("a URL is not a target; write only its host")
	}
	if address, length, isCIDR := strings.Cut(text, "/"); isCIDR {
		return parseCIDR(address, length)
	}
	if addr, ok := parseAddr(text); ok {
		return Target{Addrs: netipx.IPRangeFrom(addr, addr)}, nil
	}
	if low, high, dashed := strings.Cut(text, "-"); dashed {
		from, fromOK := parseAddr(strings.TrimSpace(low))
		to, toOK := parseAddr(strings.TrimSpace(high))
		if addrs := netipx.IPRangeFrom(from, to); addrs.IsValid() {
			return Target{Addrs: addrs}, nil
		} else if fromOK && toOK {
			return Target{}, errors.New("a range runs from low to high within one address family")
		}
	}
	if _, _, hasPort := cutPort(text); hasPort {
		return Target{}, errors.New("a target cannot have a port")
	}
	pattern, err := ParsePattern(text)
	return Target{Pattern: pattern}, err
}

func parseCIDR(address, length string) (Target, error) {
	addr, err := netip.ParseAddr(address)
	if err != nil || addr.Zone() != "" {
		return Target{}, errors.New(`only an address can stand before "/"`)
	}
	prefix, err := netip.ParsePrefix(address + "/" + length)
	if err != nil {
		return Target{}, fmt.Errorf("the prefix length must be 0 to %d", addr.BitLen())
	}
	const mappedBits = 96
	if addr.Is4In6() && prefix.Bits() >= mappedBits {
		prefix = netip.PrefixFrom(addr.Unmap(), prefix.Bits()-mappedBits)
	}
	return Target{Addrs: netipx.RangeOfPrefix(prefix.Masked())}, nil
}

// parseAddr unmaps, so that ::ffff:10.0.0.1 and 10.0.0.1 are one address.
func parseAddr(text string) (netip.Addr, bool) {
	addr, err := netip.ParseAddr(text)
	if err != nil || addr.Zone() != "" {
		return netip.Addr{}, false
	}
	return addr.Unmap(), true
}

// cutPort splits "host:443" or "[::1]:443". A bare IPv6 address has no port.
func cutPort(text string) (host string, port uint16, found bool) {
	at := strings.LastIndexByte(text, ':')
	if at < 0 {
		return text, 0, false
	}
	number, err := strconv.ParseUint(text[at+1:], 10, 16)
	if err != nil || number == 0 {
		return text, 0, false
	}
	host = text[:at]
	if strings.HasPrefix(host, "[") && strings.HasSuffix(host, "]") {
		return host[1 : len(host)-1], uint16(number), true
	}
	if strings.Contains(host, ":") {
		return text, 0, false
	}
	return host, uint16(number), true
}
