package policy

import (
	"fmt"
	"slices"
)

// maxWarnings keeps a reply within what the Fastlet reads of it.
const maxWarnings = 20

func (p *Policy) warnf(format string, args ...any) {
	p.warnings = append(p.warnings, fmt.Sprintf(format, args...))
}

func (p *Policy) warnAboutDeadAddressRules() {
	for i, r := range p.addrRules {
		// A rule without a target is an IPv4 rule and an IPv6 twin; judge the first.
		if i > 0 && p.addrRules[i-1].place == r.place {
			continue
		}
		if winner, overruled := p.overruledBy(r); overruled {
			p.warnf("%s: %s can never match, because %s overrules it", r.place, r.prefix, winner)
		}
	}
}

// overruledBy finds one rule of the opposite action that wins wherever r matches.
func (p *Policy) overruledBy(r addrRule) (Place, bool) {
	ahead := true
	for _, other := range p.addrRules {
		if other.place == r.place {
			ahead = false
		}
		if other.allow == r.allow || other.prefix.Bits() > r.prefix.Bits() || !other.prefix.Contains(r.prefix.Addr()) {
			continue
		}
		var wins bool
		switch {
		case other.allow:
			wins = ahead && other.prefix == r.prefix && len(other.ports) == 0 && len(r.ports) == 0
		case len(other.ports) > 0:
			wins = len(r.ports) > 0 && !anyPort(r.ports, func(port uint16) bool { return !other.ports.Contains(port) })
		default:
			wins = ahead
		}
		if wins {
			return other.place, true
		}
	}
	return Place{}, false
}

func anyPort(ports Ports, test func(uint16) bool) bool {
	for port := range ports.Each {
		if test(port) {
			return true
		}
	}
	return false
}

// Warnings lists the rules that have no effect, alone or under this overlay.
func (e Evaluator) Warnings() []string {
	warnings := slices.Clone(e.Policy.warnings)
	outsideCap := func(place Place, ports Ports) {
		if limit := e.Overlay.PortCap; len(limit) > 0 && len(ports) > 0 && !anyPort(ports, limit.Contains) {
			warnings = append(warnings, fmt.Sprintf("%s: can never match, because its ports lie outside reachable.ports.cap", place))
		}
	}
	for _, r := range e.Policy.nameRules {
		outsideCap(r.place, r.ports)
	}
	for _, r := range e.Policy.addrRules {
		if r.allow {
			outsideCap(r.place, r.ports)
		}
	}
	if e.Pod.NamesOnly && len(e.Policy.addrRules) > 0 {
		warnings = append(warnings, fmt.Sprintf("%s: rules for addresses and ports have no effect under MODE=dns", e.Policy.addrRules[0].place))
	}
	warnings = slices.Compact(warnings)
	if len(warnings) > maxWarnings {
		warnings = append(warnings[:maxWarnings], fmt.Sprintf("and %d more", len(warnings)-maxWarnings))
	}
	return warnings
}
