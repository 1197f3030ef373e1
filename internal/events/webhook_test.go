package events

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/testutil"
	"go.uber.org/zap"
)

func neverDial(context.Context, string, string) (net.Conn, error) { return nil, errors.New("no route") }

// serve returns a config whose webhook can be reached only through its Dial.
func serve(t *testing.T, handle http.HandlerFunc) Config {
	server := httptest.NewServer(handle)
	t.Cleanup(server.Close)
	return Config{SandboxID: "sbx-12", Webhook: "http://hook.test/secret", Dial: func(ctx context.Context, network, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, network, server.Listener.Addr().String())
	}}
}

// deliver runs the stream until one alert has been given up or delivered.
func deliver(t *testing.T, s *Stream) {
	s.webhook.firstPause = time.Millisecond
	ctx, stop := context.WithTimeout(t.Context(), time.Minute)
	var running sync.WaitGroup
	running.Go(func() { s.Run(ctx) })
	for ctx.Err() == nil && testutil.ToFloat64(s.webhook.delivered)+testutil.ToFloat64(s.webhook.failed) == 0 {
		time.Sleep(time.Millisecond)
	}
	stop()
	running.Wait()
}

func TestAlertBody(t *testing.T) {
	const common = `POST application/json {"hostname":"paste.test","timestamp":"2026-03-04T05:06:07Z","source":"opensandbox-egress",`
	for uid, rest := range map[string]string{
		PodSubject: `"sandboxId":"sbx-12"}`,
		"uid-1":    `"sandboxId":"uid-1","subject":"uid-1","rule":"default"}`,
	} {
		var got atomic.Value
		s, _ := newStream(t, serve(t, func(_ http.ResponseWriter, r *http.Request) {
			body, _ := io.ReadAll(r.Body)
			got.Store(r.Method + " " + r.Header.Get("Content-Type") + " " + string(body))
		}))
		event := denied(uid, "paste.test")
		event.Time = time.Date(2026, 3, 4, 6, 6, 7, 999, time.FixedZone("", 3600))
		s.Record(event)
		deliver(t, s)
		same[any](t, got.Load(), common+rest)
	}
}

func TestOnlyLookupsThatAPolicyDeniedRaiseAlerts(t *testing.T) {
	s, _ := newStream(t, Config{Webhook: "http://hook.test", Dial: neverDial})
	expansion, inactive := denied("a", "a.test.cluster.local"), denied("a", "a.test")
	expansion.Incidental, inactive.Rule = true, "inactive"
	for _, e := range []Event{
		resolved("a", "a.test"), expansion, inactive, denied("", "a.test"), {Kind: Packet, Subject: "a"}, {Kind: Connection, Subject: "a", Name: "a.test"},
	} {
		s.Record(e)
	}
	same(t, len(s.webhook.queue.events), 0)
	service := denied("a", "db.cluster.local")
	service.SearchList = true
	s.Record(service)
	same(t, len(s.webhook.queue.events), 1)
}

func TestRetries(t *testing.T) {
	for _, c := range []struct {
		statuses  []int
		delivered float64
	}{
		{[]int{204}, 1}, {[]int{500, 503, 200}, 1}, {[]int{404}, 0}, {[]int{307}, 0}, {[]int{500, 500, 500, 500}, 0},
	} {
		var calls atomic.Int64
		s, _ := newStream(t, serve(t, func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Location", "/elsewhere")
			w.WriteHeader(c.statuses[min(int(calls.Add(1)), len(c.statuses))-1])
		}))
		s.Record(denied("a", "a.test"))
		deliver(t, s)
		same(t, int(calls.Load()), len(c.statuses))
		same(t, testutil.ToFloat64(s.webhook.delivered), c.delivered)
	}
}

func TestAFloodLeavesRoomForOtherAlerts(t *testing.T) {
	s, _ := newStream(t, Config{Webhook: "http://hook.test", Dial: neverDial})
	for range 1000 {
		s.Record(denied("loud", "a.test"))
	}
	loud := len(s.webhook.queue.events)
	s.Record(denied("quiet", "a.test"))
	same(t, len(s.webhook.queue.events), loud+1)
	same(t, loud >= 256 && loud < 1000, true)
	same(t, testutil.ToFloat64(s.webhook.dropped), float64(1000-loud))
}

func TestTheURLStaysOutOfMessages(t *testing.T) {
	for _, bad := range []string{"hook.test/secret", "ftp://hook.test/secret", "http:///secret", "http://a b/secret"} {
		if _, err := New(Config{Webhook: bad, Dial: neverDial}, prometheus.NewRegistry(), zap.NewNop()); err == nil || strings.Contains(err.Error(), "secret") {
			t.Errorf("%s: %v", bad, err)
		}
	}
	s, logs := newStream(t, Config{Webhook: "http://hook.test/secret", Dial: neverDial})
	s.Record(denied("a", "a.test"))
	deliver(t, s)
	same[any](t, logs.FilterMessageSnippet("webhook").All()[0].ContextMap()["error"], "no route")
}

func TestOtherKindsOfAlert(t *testing.T) {
	const common = `"timestamp":"0001-01-01T00:00:00Z","source":"opensandbox-egress",`
	to := netip.AddrPortFrom(web, 443)
	for want, event := range map[string]Event{
		`{"hostname":"",` + common + `"sandboxId":"a","subject":"a","rule":"default","kind":"packet","address":"203.0.113.10","port":443,"protocol":"udp"}`: {
			Kind: Packet, Subject: "a", Rule: "default", Destination: to, Protocol: "udp",
		},
		`{"hostname":"a.test",` + common + `"sandboxId":"sbx-12","rule":"default","kind":"connection","address":"203.0.113.10","port":443,"protocol":"tcp"}`: {
			Kind: Connection, Subject: PodSubject, Rule: "default", Name: "a.test", Destination: to, Protocol: "tcp",
		},
	} {
		var got atomic.Value
		cfg := serve(t, func(_ http.ResponseWriter, r *http.Request) {
			body, _ := io.ReadAll(r.Body)
			got.Store(r.Header.Get("Authorization") + " " + string(body))
		})
		cfg.WebhookKinds, cfg.WebhookAuth = []Kind{Connection, Packet}, "Bearer secret"
		s, _ := newStream(t, cfg)
		s.Record(denied("a", "not-asked-for.test"))
		s.Record(Event{Kind: Packet, Subject: "a", Rule: invalidPacket})
		s.Record(event)
		same(t, len(s.webhook.queue.events), 1)
		deliver(t, s)
		same[any](t, got.Load(), "Bearer secret "+want)
	}
}

func TestPacketsLeaveRoomForLookups(t *testing.T) {
	s, _ := newStream(t, Config{Webhook: "http://hook.test", Dial: neverDial, WebhookKinds: []Kind{Packet, Lookup}})
	for range 1000 {
		s.Record(Event{Kind: Packet, Subject: "a"})
	}
	packets := len(s.webhook.queue.events)
	s.Record(denied("a", "a.test"))
	same(t, packets < 1000 && len(s.webhook.queue.events) == packets+1, true)
}

func TestAnEchoedHeaderStaysOutOfTheLog(t *testing.T) {
	for _, start := range []string{"", "HTTP/1.1 ", "HTTP/1.1 200 OK\r\n", "HTTP/1.1 200 OK\r\nContent-Length: "} {
		cfg := serve(t, func(w http.ResponseWriter, r *http.Request) {
			_, _ = io.Copy(io.Discard, r.Body)
			if conn, _, err := http.NewResponseController(w).Hijack(); err == nil {
				defer conn.Close()
				_, _ = io.WriteString(conn, start+r.Header.Get("Authorization")+"\r\n\r\n")
			}
		})
		cfg.WebhookAuth = "Bearer secret"
		s, logs := newStream(t, cfg)
		s.Record(denied("a", "a.test"))
		deliver(t, s)
		if warnings := logs.FilterMessageSnippet("webhook").All(); len(warnings) != 1 || strings.Contains(fmt.Sprint(warnings[0].ContextMap()), "secret") {
			t.Errorf("after %q: %v", start, warnings)
		}
	}
}
