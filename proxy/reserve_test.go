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

// The pod's memory is used up in every way, and latecomers have taken all that they may of the reserve.
func TestTheReserveCarriesWholeRequests(t *testing.T) {
	const latecomers, requests = 7, 2
	pod := budget.New(256*budget.MiB, nil)
	cfg, err := Config{Addrs: []netip.AddrPort{{}}, Memory: pod.Account(budget.Relays)}.withDefaults()
	must(t, err)
	w := newWeb(t, intercept.Config{DownloadWindow: cfg.Intercept.DownloadWindow}, configured(cfg))
	w.setVault(secret, bearer, "api.test")

	for _, use := range []budget.Use{budget.Rules, budget.Policies, budget.Leases} {
		other := pod.Account(use)
		taken := budget.Cost{Heap: other.Left()}
		must(t, other.Take(taken))
	}
	hog(t, w.server, "early")
	for n := range latecomers {
		hog(t, w.server, fmt.Sprint("late", n))
	}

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
