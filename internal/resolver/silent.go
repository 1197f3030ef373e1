package resolver

import "net/netip"

// Silent lists the configured servers that did not reply to their last probe, and reports whether that is all of them.
func (r *Resolver) Silent() (servers []netip.AddrPort, all bool) {
	for _, server := range r.configured {
		if server.silent.Load() {
			servers = append(servers, server.addr)
		}
	}
	return servers, len(servers) == len(r.configured)
}
