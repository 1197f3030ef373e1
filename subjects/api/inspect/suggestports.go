package inspect

import (
	"slices"

	"fastlet-egress/internal/policy"
)

const (
	// maxSuggestedPorts is what one rule may have.
	maxSuggestedPorts = 256

	// portFTP leads to data connections, whose ports differ from one run to the next.
	portFTP = 21
)

// rulePorts turns the ports that were used, with 0 for anything but TCP, into those of a rule.
// It returns nil if no list of ports would let the same job run again.
func rulePorts(used []uint16) (ports []policy.PortRange) {
	set := policy.PortsOf(used...)
	if set.Contains(0) || set.Contains(portFTP) || set.Count() > maxSuggestedPorts {
		return nil
	}
	// Single ports, not ranges, because OpenSandbox's server takes only those.
	for port := range set.Each {
		ports = append(ports, policy.PortRange{Low: port, High: port})
	}
	return ports
}

// namePorts knows on which ports each name was used.
type namePorts struct {
	byName map[policy.Name][]uint16 // 0 stands for anything but TCP
	common []uint16                 // the TCP ports of all names

	unheld, guessed []string // the targets for which forRule has given no ports, or the common ones
}

func portsByName(used Used) *namePorts {
	p := &namePorts{byName: map[policy.Name][]uint16{}}
	for _, flow := range used.Flows {
		var port uint16
		if flow.Use().Flow.TCP {
			port = flow.Port
		}
		var names []policy.Name
		if flow.Name != "" {
			names = append(names, flow.Name)
		}
		// A record has only the latest of the names that share its address. The client may have meant any of them.
		if !flow.Relayed || !policy.IsWebPort(flow.Port) {
			names = append(names, used.Answers[flow.Addr]...)
		}
		for _, name := range names {
			p.byName[name] = append(p.byName[name], port)
		}
		if len(names) > 0 && port != 0 && port != portFTP {
			p.common = append(p.common, port)
		}
	}
	if len(p.common) == 0 {
		p.common = []uint16{policy.PortHTTPS}
	}
	slices.Sort(p.common)
	p.common = slices.Compact(p.common)
	return p
}

// forRule returns the ports for the rule that stands for some names.
func (p *namePorts) forRule(target string, names []policy.Name) []policy.PortRange {
	var used []uint16
	for _, name := range names {
		used = append(used, p.byName[name]...)
	}
	if len(used) == 0 {
		// The name has to resolve, and a rule without ports would open them all.
		used, p.guessed = p.common, append(p.guessed, target)
	}
	ports := rulePorts(used)
	if ports == nil {
		p.unheld = append(p.unheld, target)
	}
	return ports
}
