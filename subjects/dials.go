package subjects

import (
	"context"
	"net/netip"
	"slices"
	"time"

	"go.uber.org/zap"
	"golang.org/x/time/rate"

	"fastlet-egress/internal/events"
	"fastlet-egress/internal/policy"
	"fastlet-egress/nft"
)

const (
	// dialLookPeriod is less than the 10 s for which conntrack keeps a flow that was
	// reset. A large table is read less often, to take one part in dialLookShare of the time.
	dialLookPeriod = 8 * time.Second
	dialLookShare  = 100
)

// WatchDials calls NoteDials until ctx ends, so that "egress suggest" hears of flows before conntrack forgets them.
func (r *Registry) WatchDials(ctx context.Context, note func(uid string, dial events.Dial)) {
	warn := rate.Sometimes{Interval: time.Hour}
	for wait := dialLookPeriod; sleep(ctx, wait); {
		start := time.Now()
		if err := r.NoteDials(note); err != nil {
			warn.Do(func() { r.Log.Warn("cannot read conntrack; suggestions will lack addresses", zap.Error(err)) })
		}
		wait = min(max(dialLookPeriod, dialLookShare*time.Since(start)), time.Minute)
	}
}

// NeedsAddressRule reports whether allowing the names that a subject has used
// would not be enough for one of its connections through the proxy.
func (r *Registry) NeedsAddressRule(connection events.Event) bool {
	v, to := r.view(), connection.Destination
	s := v.byUID[connection.Subject]
	switch {
	case !s.isActive():
		return false
	case connection.Name != "":
		return !v.nameOpens(to.Addr())
	}
	return policy.WebPort(to.Port()) || !v.openedByLookup(s, to.Addr())
}

// nameOpens reports whether addr would get a lease as the answer to an allowed name.
func (v *view) nameOpens(addr netip.Addr) bool {
	return v.rules(policy.DenyAll).Earns(policy.Verdict{Allowed: true}, addr).Open
}

func (v *view) openedByLookup(s *subject, addr netip.Addr) bool {
	_, named := s.book.Name(addr)
	return named && v.nameOpens(addr)
}

// NoteDials reads conntrack, on a socket of its own, for the flows that no
// lookup accounts for. The proxy reports its own.
func (r *Registry) NoteDials(note func(uid string, dial events.Dial)) error {
	v := r.view()
	if len(v.byUID) == 0 {
		return nil
	}
	flows, err := nft.OpenConntrack()
	if err != nil {
		return err
	}
	defer flows.Close()
	return flows.Sweep(func(flow nft.Flow) nft.FlowEdit {
		s := v.at(flow.Source)
		// The address may have found a new tenant since v.
		if s.isActive() && r.goesStraightOut(v, flow) && !v.openedByLookup(s, flow.To.Addr) && r.view().same(v.public(s)) != nil {
			dial := events.Dial{Addr: flow.To.Addr}
			if flow.To.TCP {
				dial.Port = flow.To.Port
			}
			note(s.uid, dial)
		}
		return nft.FlowEdit{}
	})
}

// goesStraightOut reports whether a subject's flow goes out past DNS and the proxy.
func (r *Registry) goesStraightOut(v *view, flow nft.Flow) bool {
	switch {
	case flow.To.Port == policy.PortDNS, flow.To.TCP && flow.RedirectPort == r.cfg.ProxyPort:
		return false
	case v.pod.Sidecar && (flow.Generation == nft.OwnGeneration || !slices.Contains(v.pod.Addrs, flow.Source)):
		return false // ours, or inbound
	}
	return !v.pod.Local(flow.To.Addr)
}
