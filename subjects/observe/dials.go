package observe

import (
	"context"
	"slices"
	"time"

	"go.uber.org/zap"
	"golang.org/x/time/rate"

	"fastlet-egress/internal/background"
	"fastlet-egress/internal/events"
	"fastlet-egress/internal/policy"
	"fastlet-egress/nft"
	"fastlet-egress/subjects/state"
)

const (
	// dialReadPeriod is less than the 10 s for which conntrack keeps a flow that was reset.
	dialReadPeriod = 8 * time.Second

	// A large table is read less often, so that the pause is this many times the reading.
	pausePerRead = 100
)

// Dials finds the flows that no lookup accounts for, which "egress suggest" needs. The proxy reports its own.
type Dials struct {
	Views     state.Views
	ProxyPort uint16
	ReadFlows func(see func(nft.Flow)) error
	Record    func(uid string, dial events.Dial)
	Log       *zap.Logger
}

// Run calls Read until ctx ends, often enough to see flows before conntrack forgets them.
func (d Dials) Run(ctx context.Context) {
	warn := rate.Sometimes{Interval: time.Hour}
	for wait := dialReadPeriod; background.Sleep(ctx, wait); {
		start := time.Now()
		if err := d.Read(); err != nil {
			warn.Do(func() { d.Log.Warn("cannot read conntrack; suggestions will lack addresses", zap.Error(err)) })
		}
		wait = min(max(dialReadPeriod, pausePerRead*time.Since(start)), time.Minute)
	}
}

// Read goes through conntrack once.
func (d Dials) Read() error {
	v := d.Views()
	if v.Len() == 0 {
		return nil
	}
	return d.ReadFlows(func(flow nft.Flow) {
		s := v.At(flow.Source)
		if !s.Active() || !d.goesStraightOut(v, flow) || openedByLookup(v, s, flow.To.Addr) {
			return
		}
		dial := events.Dial{Addr: flow.To.Addr}
		if flow.To.TCP {
			dial.Port = flow.To.Port
		}
		if d.Views().StillActive(v.Public(s)) != nil { // the address may have a new tenant by now
			d.Record(s.UID, dial)
		}
	})
}

// goesStraightOut reports whether a flow leaves the pod without passing the DNS server or the proxy.
func (d Dials) goesStraightOut(v *state.View, flow nft.Flow) bool {
	switch {
	case flow.To.Port == policy.PortDNS, flow.To.TCP && flow.RedirectPort == d.ProxyPort:
		return false
	case v.Pod.Sidecar && (flow.Generation == nft.OwnGeneration || flow.Generation == 0 && !slices.Contains(v.Pod.Addrs, flow.Source)):
		return false // the daemon's own flow, or an inbound one
	}
	return !v.Pod.Local(flow.To.Addr)
}
