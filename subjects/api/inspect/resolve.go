package inspect

import (
	"context"
	"net/netip"
	"slices"
	"time"

	"github.com/miekg/dns"

	"fastlet-egress/internal/policy"
	"fastlet-egress/internal/resolver"
)

// resolveTimeout is for all the lookups of one explanation. It leaves time to answer within the API's own limit.
const resolveTimeout = 10 * time.Second

// resolve goes through the cache that the sandboxes use, so it sees their answers.
func (p Parts) resolve(ctx context.Context, name policy.Name, servers []netip.Addr, ipv6 bool) (policy.Resolution, error) {
	answer, err := p.Resolver.Resolve(ctx, resolver.Query{Name: name, Type: dns.TypeA, Servers: servers})
	if err != nil {
		return policy.Resolution{}, err
	}
	found := answer.Resolution
	if ipv6 {
		// Like a client, make do with the first family if the second fails.
		if answer, err := p.Resolver.Resolve(ctx, resolver.Query{Name: name, Type: dns.TypeAAAA, Servers: servers}); err == nil {
			found.Addrs = slices.Concat(found.Addrs, answer.Resolution.Addrs)
			if len(found.Chain) == 0 {
				found.Chain = answer.Resolution.Chain
			}
		}
	}
	return found, nil
}
