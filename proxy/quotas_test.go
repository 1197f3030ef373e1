package proxy

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus/testutil"

	"fastlet-egress/internal/budget"
)

// poolMemory is the proxy's account in a pool's container.
func poolMemory() *budget.Account { return budget.New(256*budget.MiB, nil).Account(budget.Relays) }

// takeAll returns how many units a subject gets.
func takeAll(quota *budget.Quota, uid string) (got int) {
	for got < 1<<16 && quota.Take(uid, 1) == nil {
		got++
	}
	return got
}

func TestHowManyRelaysASubjectGets(t *testing.T) {
	for what, c := range map[string]struct {
		cfg         Config
		least, most int
	}{
		"by default":            {Config{MaxRelays: 4096}, 1024, 1024},
		"under a cap":           {Config{MaxRelays: 4096, MaxRelaysPerSubject: 4}, 4, 4},
		"under a high cap":      {Config{MaxRelays: 4096, MaxRelaysPerSubject: 4096}, 2048, 2048},
		"in a pool":             {Config{MaxRelays: 4096, Memory: poolMemory()}, 400, 1024},
		"in a sidecar":          {Config{MaxRelays: 4096, Sidecar: true}, 4096, 4096},
		"in a sidecar with cap": {Config{MaxRelays: 4096, Sidecar: true, MaxRelaysPerSubject: 100}, 100, 100},
	} {
		if got := takeAll(newRelayQuota(c.cfg), "a"); got < c.least || got > c.most {
			t.Errorf("%s: %d relays, want %d to %d", what, got, c.least, c.most)
		}
	}
}

func TestABrowserFitsBesideAllTheBuffersThatItMayHave(t *testing.T) {
	cfg := Config{MaxRelays: DefaultMaxRelays, Memory: poolMemory()}
	for buffers := newBufferQuota(cfg); buffers.take("a", smallBuffer); {
		continue
	}
	if got := takeAll(newRelayQuota(cfg), "a"); got < 300 {
		t.Errorf("%d relays, want 300", got)
	}
}

func TestLatecomersGetRelays(t *testing.T) {
	for _, cfg := range []Config{{MaxRelays: 256}, {MaxRelays: 4096}, {MaxRelays: 4096, Memory: poolMemory()}} {
		quota := newRelayQuota(cfg)
		for n := range 32 {
			if takeAll(quota, fmt.Sprint(n)) == 0 {
				t.Fatalf("%+v: nothing is left after %d greedy subjects", cfg, n)
			}
		}
	}
}

func (w *world) wantTurnedAway(l *limit, want int, cause string) {
	w.t.Helper()
	var got int
	w.with(func() {
		for _, event := range w.events {
			if event.Rule == ruleLimit && event.Subject != "" && event.Destination.IsValid() && strings.Contains(event.Error, cause) {
				got++
			}
		}
	})
	if counted, logged := int(testutil.ToFloat64(l.counter)), w.logs.FilterMessageSnippet(l.reached).Len(); got != want || counted != want || logged != 1 {
		w.t.Errorf("%s: %d events, %d counted and %d logged; want %d, %d and 1", cause, got, counted, logged, want, want)
	}
}

func TestEveryRefusedRelayIsAnEvent(t *testing.T) {
	w := newWorld(t, configured(Config{MaxRelays: 3, MaxRelaysPerSubject: 2}))
	w.bind(boxA, "allow")
	w.bind(boxB, "allow")
	const to, first = "192.0.2.1:443", "\x00ping"
	client, origin := w.passes(boxA, to, first)
	w.connect(boxA, to) // a silent client counts too
	for range 5 {
		w.refuses(boxA, to, first)
	}
	w.passes(boxB, to, first)
	w.refuses(boxB, to, first)
	talk(client, origin)
	w.wantTurnedAway(w.server.limits.subject, 5, "MAX_RELAYS_PER_SUBJECT")
	w.wantTurnedAway(w.server.limits.total, 1, "no more relays")

	client.reset()
	eventually(t, "the relay is given back", func() bool { return w.server.relays.InUse() == 2 })
	w.passes(boxA, to, first)
}

func TestWhatDoesNotFitInMemoryIsRefused(t *testing.T) {
	memory := poolMemory()
	w := newWorld(t, configured(Config{Memory: memory}))
	w.bind(boxA, "allow")
	cookies := request("a.test\r\nCookie: " + strings.Repeat("x", 20<<10))
	w.passes(boxA, "192.0.2.1:80", cookies)
	eventually(t, "the preamble is given back", func() bool { return w.server.preambles.InUse() == 0 })

	memory.Force(budget.Cost{Heap: memory.Left() - relayCost.Total() - 4*budget.KiB})
	w.bind(boxB, "allow")
	w.refuses(boxB, "192.0.2.1:80", cookies)
	eventually(t, "the relay is given back", func() bool { return w.server.relays.InUse() == 1 })
	w.passes(boxB, "192.0.2.1:80", request("a.test"))
	w.refuses(boxA, "192.0.2.1:80", request("a.test"))
	w.wantTurnedAway(w.server.limits.memory, 2, "memory")
}

func TestSourcePortsCountUntilTimeWaitIsOver(t *testing.T) {
	const to, ports = "192.0.2.1:80", 8
	start := func(t *testing.T, timeWait time.Duration) *world {
		w := newWorld(t, func(s *Server) {
			s.ports = newSourcePorts(s.cfg, ports)
			s.ports.timeWait = timeWait
		})
		w.bind(boxA, "allow")
		w.bind(boxB, "allow")
		return w
	}
	exchange := func(w *world, source netip.Addr, clientClosesFirst bool) {
		first, second := w.passes(source, to, "\x00ping")
		if !clientClosesFirst {
			first, second = second, first
		}
		first.Close()
		second.expectEOF()
		second.Close()
		w.awaitRelays(0)
	}
	t.Run("one subject gets half", func(t *testing.T) {
		w := start(t, time.Hour)
		for range ports / 2 {
			exchange(w, boxA, true)
		}
		w.refuses(boxA, to, "\x00ping")
		w.wantTurnedAway(w.server.limits.sourcePorts, 1, "TIME_WAIT")
		w.passes(boxB, to, "\x00ping")
	})
	t.Run("a server that closes first leaves none", func(t *testing.T) {
		w := start(t, time.Hour)
		for range 2 * ports {
			exchange(w, boxA, false)
		}
	})
	t.Run("they come back", func(t *testing.T) {
		w := start(t, time.Millisecond)
		exchange(w, boxA, true)
		eventually(t, "the port is free", func() bool { return w.server.ports.all.InUse() == 0 })
	})
}
