package proxy

import (
	"fmt"
	"net/http"
	"net/netip"
	"testing"

	"fastlet-egress/internal/budget"
	"fastlet-egress/proxy/intercept"
)

// hog gives a subject all that it can get of each quota that costs memory.
func hog(t *testing.T, s *Server, uid string) {
	t.Helper()
	for _, quota := range []*budget.Quota{s.sessions, s.relays, s.preambles, s.buffers.quota, s.ports.all} {
		room := quota.Room(uid)
		must(t, quota.Take(uid, room))
		t.Cleanup(func() { quota.Release(uid, room) })
	}
}

// stockPod returns a pool's memory, and the settings of a proxy that draws on it.
func stockPod(t *testing.T) (*budget.Budget, Config) {
	t.Helper()
	pod := budget.New(256*budget.MiB, nil)
	cfg, err := Config{Addrs: []netip.AddrPort{{}}, Memory: pod.Account(budget.Relays)}.withDefaults()
	must(t, err)
	return pod, cfg
}

// crowd uses up the pod's memory in every way, and lets latecomers take all that they may of the reserve.
func crowd(t *testing.T, pod *budget.Budget, s *Server) {
	t.Helper()
	const latecomers = 7
	for _, use := range []budget.Use{budget.Rules, budget.Policies, budget.Leases} {
		other := pod.Account(use)
		taken := budget.Cost{Heap: other.Left()}
		must(t, other.Take(taken))
	}
	hog(t, s, "early")
	for n := range latecomers {
		hog(t, s, fmt.Sprint("late", n))
	}
}

// Each of these connections leaves its source port in TIME_WAIT, which costs memory.
func TestTheReserveCarriesManyShortConnections(t *testing.T) {
	const to, connections = "192.0.2.1:80", 512
	pod, cfg := stockPod(t)
	w := newWorld(t, configured(cfg))
	w.bind(boxA, "allow")
	crowd(t, pod, w.server)

	for range connections {
		client, origin := w.passes(boxA, to, "\x00ping")
		client.Close()
		origin.expectEOF()
		origin.Close()
		w.awaitRelays(0)
	}
	w.refuses(boxA, to, "\x00ping")
	w.wantTurnedAway(w.server.limits.memory, 1, "memory")
}

func TestTheReserveCarriesWholeRequests(t *testing.T) {
	const requests = 2
	pod, cfg := stockPod(t)
	w := newWeb(t, intercept.Config{DownloadWindow: cfg.Intercept.DownloadWindow}, configured(cfg))
	w.setVault(secret, bearer, "api.test")
	crowd(t, pod, w.server)

	w.serve(func(reply http.ResponseWriter, r *http.Request) {
		_ = http.NewResponseController(reply).Flush() // the client sees a failure
		<-r.Context().Done()
	}, "h2")
	for n := range requests {
		reply, err := w.http2Client().RoundTrip(newRequest(t, http.MethodGet, "/", nil))
		must(t, err)
		defer reply.Body.Close()
		if reply.StatusCode != http.StatusOK {
			t.Fatalf("request %d got %s", n+1, reply.Status)
		}
	}
}
