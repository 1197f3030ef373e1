package observe

import (
	"net/netip"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"fastlet-egress/internal/events"
	"fastlet-egress/internal/policy"
	"fastlet-egress/nft"
	"fastlet-egress/subjects/leases"
	"fastlet-egress/subjects/state"
)

var slot = netip.MustParseAddr("172.30.0.4")

func tenant(uid string, generation uint16, zone nft.Zone) *state.Subject {
	s := &state.Subject{Generation: generation, Zone: uint16(zone), Book: leases.NewBook(time.Minute)}
	s.UID, s.Network.Addr, s.Ready, s.Policy = uid, slot, true, policy.DenyAll
	return s
}

// flowOf has the same ID for every tenant, as the flows of clones have.
func flowOf(s *state.Subject, sent uint64) nft.Flow {
	return nft.Flow{
		ID: 1, Source: slot, Zone: nft.Zone(s.Zone), Generation: nft.Generation(s.Generation), Counters: nft.Counters{Sent: sent},
		Protocol: unix.IPPROTO_TCP, To: policy.Flow{Addr: netip.MustParseAddr("203.0.113.10"), Port: 8080, TCP: true},
	}
}

func TestALastTenantsFlowIsNotCountedForTheNext(t *testing.T) {
	for name, nextZone := range map[string]nft.Zone{"before the purge": nft.FirstZone, "reported after the purge": 0} {
		t.Run(name, func(t *testing.T) {
			view := state.NewDraft(policy.Pod{}, &policy.Overlay{})
			views, metrics := state.Views(func() *state.View { return view.View }), prometheus.NewRegistry()
			stream, err := events.New(events.Config{Subjects: Subjects{views}}, metrics, zap.NewNop())
			if err != nil {
				t.Fatal(err)
			}
			flows := NewFlows(FlowParts{Views: views, ProxyPort: 15354, Events: stream, Metrics: metrics, Log: zap.NewNop()})
			report := func(flow nft.Flow) {
				if flows.Wants(flow) {
					flows.Collect(flow)
				}
			}
			last, next := tenant("last", 7, 0), tenant("next", 8, nextZone)
			view.Put(last)
			report(flowOf(last, 1))

			flows.Closing(last)
			view.Remove(last)
			stream.Depart(last.UID)
			view.Put(next)
			report(flowOf(last, 10))
			report(flowOf(next, 100))

			for uid, want := range map[string]events.Traffic{last.UID: {Flows: 1, Sent: 11}, next.UID: {Flows: 1, Sent: 100}} {
				if got := stream.Totals(uid); got != want {
					t.Errorf("%s has %+v, want %+v", uid, got, want)
				}
			}
		})
	}
}
