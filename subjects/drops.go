package subjects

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

	"fastlet-egress/internal/events"
	"fastlet-egress/internal/policy"
	"fastlet-egress/nft"
)

const samplerRetry = 5 * time.Second

// SampleDrops turns the kernel's samples of dropped packets into events, until ctx ends. It may be called once.
func (r *Registry) SampleDrops(ctx context.Context, redirects *nft.Redirects, record func(events.Event)) {
	with := promauto.With(r.Metrics)
	up := with.NewGauge(prometheus.GaugeOpts{Name: "egress_drop_telemetry_sampler_up", Help: "1 while samples of dropped packets are being read."})
	samples := with.NewCounterVec(prometheus.CounterOpts{Name: "egress_blocked_samples_total", Help: "Dropped packets that became events."}, []string{"reason"})
	warn := rate.Sometimes{Interval: time.Hour}
	for wait := time.Duration(0); sleep(ctx, wait); wait = samplerRetry {
		sampler, err := nft.OpenSampler()
		if err == nil {
			up.Set(1)
			err = sampler.Run(ctx, func(sample nft.Sample) {
				// Any rule in the namespace can log to our group, with any text.
				if counter, err := samples.GetMetricWithLabelValues(string(sample.Reason)); err == nil {
					counter.Inc()
				}
				record(r.dropEvent(redirects.Undo(sample)))
			})
			up.Set(0)
		}
		if err != nil && ctx.Err() == nil {
			warn.Do(func() { r.Log.Warn("dropped packets are counted, but will not show as events", zap.Error(err)) })
		}
	}
}

// dropEvent says whose a dropped packet was, which name led to its address, and
// which rule stands behind the kernel's reason.
func (r *Registry) dropEvent(sample nft.Sample) events.Event {
	now := time.Now()
	event := events.Event{
		Time: now, Kind: events.Packet, Source: sample.Source, Rule: string(sample.Reason),
		Protocol: protocolName(sample.Protocol), Destination: sample.Destination,
	}
	// Lookups and connections have other words for these.
	switch sample.Reason {
	case nft.DropDefault:
		event.Rule = policy.ReasonDefault.String()
	case nft.DropInactive:
		event.Rule = policy.ReasonInactive.String()
	}
	v := r.view()
	if to := sample.Destination; to.Port() == r.cfg.ProxyPort && v.pod.Local(to.Addr()) && sample.Reason != nft.DropPod {
		event.Destination = netip.AddrPort{} // it was redirected, and the sample does not say from where
	}
	s := v.at(sample.Source)
	if s == nil || sample.Reason == nft.DropSpoof { // the owner of a forged source did not send it
		return event
	}
	if event.Subject = s.uid; !s.active() {
		return event
	}
	flow := policy.Flow{Addr: sample.Destination.Addr(), TCP: sample.Protocol == unix.IPPROTO_TCP, Port: sample.Destination.Port()}
	event.Name, _ = s.book.Name(flow.Addr)

	// The rules may have changed since the drop, so the evaluator has to agree.
	verdict := v.rules(s.Policy).Flow(flow, s.book.Lease(flow.Addr, now))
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
