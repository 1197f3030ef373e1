package observe

import (
	"context"
	"net/netip"
	"strconv"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"go.uber.org/zap"
	"golang.org/x/sys/unix"
	"golang.org/x/time/rate"

	"fastlet-egress/internal/background"
	"fastlet-egress/internal/events"
	"fastlet-egress/internal/policy"
	"fastlet-egress/nft"
	"fastlet-egress/subjects/state"
)

const samplerRetry = 5 * time.Second

// Drops turns the kernel's samples of dropped packets into events.
type Drops struct {
	Views       state.Views
	ProxyPort   uint16
	OpenSampler func() (*nft.Sampler, error)
	Redirects   *nft.Redirects
	Record      func(events.Event)
	Metrics     prometheus.Registerer
	Log         *zap.Logger
}

// Run reads samples until ctx ends. It starts no goroutine, and may be called once.
func (d Drops) Run(ctx context.Context) {
	with := promauto.With(d.Metrics)
	up := with.NewGauge(prometheus.GaugeOpts{Name: "egress_drop_telemetry_sampler_up", Help: "1 while samples of dropped packets are being read."})
	samples := with.NewCounterVec(prometheus.CounterOpts{Name: "egress_blocked_samples_total", Help: "Dropped packets that became events."}, []string{"reason"})
	warn := rate.Sometimes{Interval: time.Hour}
	for wait := time.Duration(0); background.Sleep(ctx, wait); wait = samplerRetry {
		sampler, err := d.OpenSampler()
		if err == nil {
			up.Set(1)
			err = sampler.Run(ctx, func(sample nft.Sample) {
				// Any rule in the namespace can log to our group, with any text.
				if counter, err := samples.GetMetricWithLabelValues(string(sample.Reason)); err == nil {
					counter.Inc()
				}
				d.Record(d.eventOf(d.Redirects.Undo(sample)))
			})
			up.Set(0)
		}
		if err != nil && ctx.Err() == nil {
			warn.Do(func() { d.Log.Warn("dropped packets are counted, but will not show as events", zap.Error(err)) })
		}
	}
}

// eventOf says whose a dropped packet was, which name led to its address, and
// which rule stands behind the kernel's reason.
func (d Drops) eventOf(sample nft.Sample) events.Event {
	now := time.Now()
	event := events.Event{
		Time: now, Kind: events.Packet, Source: sample.Source, Rule: string(sample.Reason),
		Protocol: protocolName(sample.Protocol), Destination: sample.Destination,
	}
	// These two get the words that the events of lookups and connections use.
	switch sample.Reason {
	case nft.DropDefault:
		event.Rule = policy.ReasonDefault.String()
	case nft.DropInactive:
		event.Rule = policy.ReasonInactive.String()
	}
	v := d.Views()
	if to := sample.Destination; to.Port() == d.ProxyPort && v.Pod.Local(to.Addr()) && sample.Reason != nft.DropPod {
		event.Destination = netip.AddrPort{} // it was redirected, and the sample does not say from where
	}
	s := v.At(sample.Source)
	if s == nil || sample.Reason == nft.DropSpoof { // the owner of a forged source did not send it
		return event
	}
	event.Subject = s.UID
	if !s.Active() {
		return event
	}
	flow := policy.Flow{Addr: sample.Destination.Addr(), TCP: sample.Protocol == unix.IPPROTO_TCP, Port: sample.Destination.Port()}
	event.Name, _ = s.Book.Name(flow.Addr)
	rules := v.RulesOf(s)
	if name, dropped := s.Book.DroppedByReload(rules, flow, now); dropped {
		event.Name, event.Error = name, "a reload of the operator's rules dropped its lease; the client has to look the name up again"
	}

	// The rules may have changed since the drop, so the evaluator has to agree.
	verdict := rules.Flow(flow, s.Book.LeaseFor(flow, now))
	agrees := verdict.Reason == policy.ReasonDenyAlways && sample.Reason == nft.DropDenyAlways ||
		verdict.Reason == policy.ReasonRule && (sample.Reason == nft.DropDenySet || sample.Reason == nft.DropPortDeny)
	if agrees && !verdict.Allowed && verdict.Place.File != "" {
		event.Rule = verdict.Rule()
	}
	return event
}

func protocolName(number uint8) string {
	switch number {
	case unix.IPPROTO_TCP:
		return "tcp"
	case unix.IPPROTO_UDP:
		return "udp"
	case unix.IPPROTO_ICMP, unix.IPPROTO_ICMPV6:
		return "icmp"
	}
	return "ip-" + strconv.Itoa(int(number))
}
