package proxy

import (
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"testing"
	"weak"

	"github.com/prometheus/client_golang/prometheus/testutil"

	"fastlet-egress/internal/budget"
	"fastlet-egress/internal/policy"
	"fastlet-egress/proxy/intercept"
)

func TestOnlyBoundHostsAreDecrypted(t *testing.T) {
	w := newWeb(t, intercept.Config{})
	w.setVault(secret, bearer, "api.test")
	w.passes(boxA, apiHTTPS, hello("other.test"))
	w.passes(boxA, "192.0.2.1:9443", hello("api.test"))
	w.passes(boxA, apiHTTP, hello("api.test"))
	w.passes(boxA, apiHTTPS, request("api.test"))
	w.open("api.test", "192.0.2.1:8443").send(request("api.test"))
	w.acceptTLS("api.test").expect(get("/", "api.test", injected))
	counted := w.server.metrics.tls
	eventually(t, "the decisions on TLS are counted", func() bool {
		return testutil.ToFloat64(counted.decrypted) == 1 && testutil.ToFloat64(counted.unbound) == 2
	})
}

func TestAnOriginMustProveItsNameToGetASecret(t *testing.T) {
	const unbound = "OPTIONS / HTTP/1.1\r\nHost: api.test\r\n\r\n"
	w := newWeb(t, intercept.Config{Insecure: true})
	w.setVault(secret, bearer, "api.test")
	client := w.open("api.test", apiHTTPS).send(unbound)
	origin := w.acceptTLS("other.test").expect(unbound).send(ok)
	client.expect(ok).send(request("api.test"))
	origin.expectEnd()
	w.acceptTLS("other.test").expectEnd()
	client.expectRefusal(http.StatusBadGateway, "its certificate is not valid for this host name")

	w.with(func() {
		w.beforeDial = func(context.Context, netip.AddrPort) error { return syscall.ECONNREFUSED }
	})
	client.send(request("api.test")).expectRefusal(http.StatusBadGateway, "connection refused")
	w.wantRequests("502 GET / egress[0] []", "502 GET / egress[0] []")
}

func TestWhoGetsASecretOverPlainHTTP(t *testing.T) {
	w := newWeb(t, intercept.Config{})
	w.setPolicy(`{"egress":[{"action":"allow","target":"*.test"},{"action":"allow","target":"192.0.2.0/25"},{"action":"allow","target":"192.0.2.9"}]}`)
	w.setVault(secret, bearer, "api.test", "unlisted.test", "empty.test", "*.wild.test")
	w.publish("empty.test")
	for _, c := range []struct {
		host, to string
		gets     bool
	}{
		{"api.test", apiHTTP, true},
		{"api.test", "192.0.2.200:80", true}, // which the proxy replaces by the name's address
		{"api.test", "192.0.2.8:80", false},
		{"api.test", "192.0.2.9:80", false},
		{"unlisted.test", "192.0.2.9:80", true},
		{"unlisted.test", "192.0.2.8:80", false},
		{"empty.test", "192.0.2.9:80", false},
		{"invented.wild.test", "192.0.2.9:80", false},
	} {
		w.open(c.host, c.to).send(request(c.host))
		w.acceptPlain().expect(get("/", c.host, map[bool]string{true: injected}[c.gets]))
	}

	// Another host on the same connection gets an origin connection of its own.
	client := w.open("api.test", apiHTTP).send(request("api.test"))
	origin := w.acceptPlain().expect(get("/", "api.test", injected)).send(ok)
	client.expect(ok).send(request("other.test"))
	origin.expectEnd()
	w.acceptPlain().expect(request("other.test"))
}

func TestEachRequestMeetsTheRulesOfItsMoment(t *testing.T) {
	w, client, origin := boundPair(t, bearer)
	w.setVault("rotated", bearer, "api.test")
	client.send(request("api.test"))
	origin.expect(get("/", "api.test", "Authorization: Bearer rotated\r\n")).send(ok)
	w.setVault(secret, bearer, "other.test")
	client.expect(ok).send(request("api.test"))
	origin.expect(request("api.test")).send(ok)
	w.setPolicy(`{"egress":[{"action":"deny","target":"api.test"}]}`)
	client.expect(ok).send(request("api.test")).expectRefusal(http.StatusForbidden, "egress[0]").expectEnd()
	origin.expectEnd()
}

func TestRejudgeCutsDecryptedConnections(t *testing.T) {
	for what, change := range map[string]func(*web){
		"the name is denied": func(w *web) { w.setPolicy(`{}`) },
		"the origin's address is denied": func(w *web) {
			w.setPolicy(`{"egress":[{"action":"allow","target":"*.test"},{"action":"deny","target":"192.0.2.1"}]}`)
		},
		"the subject is closed": func(w *web) { w.rebind(boxA) },
	} {
		t.Run(what, func(t *testing.T) {
			w := newWeb(t, intercept.Config{})
			w.setVault(secret, bearer, "api.test")
			client := w.open("api.test", "192.0.2.7:443").send(request("api.test"))
			origin := w.acceptTLS("api.test").expect(get("/", "api.test", injected)).send("HTTP/1.1 200 OK\r\n\r\none")
			client.expect("HTTP/1.1 200 OK\r\n\r\none")
			kept := w.server.Rejudge(boxA)
			change(w)
			if ended := w.server.Rejudge(boxA); kept != 0 || ended != 1 || client.expectEnd() || origin.expectEnd() {
				t.Errorf("%d ended before the change and %d after it; want one reset after it", kept, ended)
			}
		})
	}
}

const readOnly = `{"egress":[{"action":"allow","target":"api.test","http":[{"methods":["GET"]}]},{"action":"allow","target":"other.test"}]}`

func TestHTTPRulesCannotBeEvaded(t *testing.T) {
	const remove = "DELETE / HTTP/1.1\r\nHost: api.test\r\n\r\n"
	w := newWeb(t, intercept.Config{}, shortSilence)
	w.setPolicy(readOnly)
	w.lease("192.0.2.1", "other.test")
	client := w.open("api.test", apiHTTPS).send(get("/", "api.test", "X-HTTP-Method-Override: DELETE\r\nX_Method_Override: DELETE\r\nConnection: Content-Length\r\n"))
	w.acceptTLS("api.test").expect(request("api.test")).send(ok)
	client.expect(ok).send(remove).expectRefusal(http.StatusForbidden, "egress[0]")
	client.send(get("/", "api.test", "Upgrade: websocket\r\n")).expectRefusal(http.StatusForbidden, "upgrade")

	client = w.open("other.test", apiHTTP).send(request("other.test"))
	w.acceptPlain().expect(request("other.test")).send(ok)
	client.expect(ok).send(remove).expectRefusal(http.StatusForbidden, "egress[0]")
	w.wantRequests("200 GET / egress[0] []", "403 DELETE / egress[0] []", "403 GET / egress[0] []", "403 DELETE / egress[0] []")

	w.refuses(boxA, apiHTTP, http2Greeting+http2Request(":authority", "other.test"))
	w.refuses(boxA, apiHTTP, http2Greeting)
	w.edit(func(rules *policy.Evaluator) { rules.Pod.Interception.HasCA = false })
	w.refuses(boxA, apiHTTPS, hello("api.test"))
	w.wantDialled(apiHTTPS, apiHTTP)
	w.refuses(boxA, "192.0.2.1:3128", connectRequest("api.test:443"))
}

func TestAHostThatGainsAnHTTPRuleLosesItsUnreadRelays(t *testing.T) {
	w := newWeb(t, intercept.Config{})
	api, _ := w.passes(boxA, apiHTTPS, hello("api.test"))
	plain, _ := w.passes(boxA, apiHTTP, request("other.test"))
	other, otherOrigin := w.passes(boxA, apiHTTPS, hello("other.test"))
	w.setVault(secret, bearer, "api.test")
	if ended := w.server.ResetUnread(boxA) + w.server.Rejudge(boxA); ended != 0 {
		t.Fatalf("a vault ended %d relays", ended)
	}
	w.setPolicy(readOnly)
	w.server.ResetUnread(boxA)
	api.expectReset()
	plain.expectReset()
	talk(other, otherOrigin)
}

func TestAnUpgradedConnectionEndsWhenARuleForbidsTheUpgrade(t *testing.T) {
	const upgrade, switched = "Upgrade: websocket\r\n", "HTTP/1.1 101 Switching Protocols\r\n\r\n"
	w := newWeb(t, intercept.Config{})
	w.setVault(secret, bearer, "api.test")
	client := w.open("api.test", apiHTTPS).send(get("/", "api.test", upgrade))
	w.acceptTLS("api.test").expect(get("/", "api.test", upgrade, injected)).send(switched)
	client.expect(switched)
	w.setPolicy(`{"egress":[{"action":"allow","target":"api.test","http":[{"upgrade":true}]}]}`)
	if ended := w.server.ResetUnread(boxA); ended != 0 {
		t.Fatal("a rule that allows the upgrade ended the connection")
	}
	w.setPolicy(readOnly)
	if ended := w.server.ResetUnread(boxA); ended != 1 {
		t.Fatalf("%d connections ended", ended)
	}
}

func TestAVaultAloneNarrowsNothing(t *testing.T) {
	w := newWeb(t, intercept.Config{}, shortSilence)
	w.setVault(secret, bearer, "api.test")
	w.edit(func(rules *policy.Evaluator) { rules.Pod.Proxy = false })
	w.lease("192.0.2.2")
	for _, first := range []string{"\x00ping", hello("neighbour.example"), hello("other.test"), request("a b")} {
		w.passes(boxA, "192.0.2.2:443", first)
		w.refuses(boxA, "192.0.2.3:443", first)
	}
	w.wantDialled(slices.Repeat([]string{"192.0.2.2:443"}, 4)...)

	// A connection that is opened ahead of need is still read.
	late, unused := w.connect(boxA, "192.0.2.2:80"), w.accept()
	late.send(request("api.test"))
	unused.expectReset()
	w.acceptPlain().expect(get("/", "api.test", injected))
}

func TestTheLimitsOfInterception(t *testing.T) {
	memory := poolMemory()
	w := newWeb(t, intercept.Config{MaxRequests: 1}, configured(Config{Memory: memory}), func(s *Server) {
		s.decrypted = budget.NewQuota(budget.Limits{Max: 2})
	})
	w.setVault(secret, bearer, "api.test")
	first := w.open("api.test", apiHTTPS).send(request("api.test"))
	origin := w.acceptTLS("api.test").expect(get("/", "api.test", injected))
	second := w.open("api.test", apiHTTPS)
	w.refuses(boxA, apiHTTPS, hello("api.test"))
	w.wantTurnedAway(w.server.limits.decrypted, 1, "decrypted")
	second.send(request("api.test")).expectRefusal(http.StatusServiceUnavailable, "1 requests in flight")

	held := w.server.sessions.InUse()
	origin.send(ok)
	first.expect(ok)
	eventually(t, "the request has ended", func() bool { return w.server.sessions.InUse() <= held-int(90*budget.KiB) })
	second.Close()
	w.awaitRelays(1)
	eventually(t, "the second connection has ended", func() bool { return w.server.decrypted.InUse() == 1 })
	memory.Force(budget.Cost{Heap: memory.Left()})
	first.send(request("api.test")).expectRefusal(http.StatusServiceUnavailable, "memory")
}

func TestIdleDecryptedConnectionsAreSmall(t *testing.T) {
	const count, limit = 100, 64 << 10
	for size, keptOrigins := range map[int]int{2000: count, 200 << 10: 16} {
		t.Run(fmt.Sprint("after ", size, " bytes"), func(t *testing.T) {
			w := newWeb(t, intercept.Config{})
			w.setVault(secret, bearer, "api.test")
			reply := fmt.Sprintf("HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s", size, noise(size))
			before := memoryInUse()
			for range count {
				client := w.open("api.test", apiHTTPS).send(request("api.test"))
				origin := w.acceptTLS("api.test").expect(get("/", "api.test", injected))
				go io.WriteString(origin, reply) //nolint:errcheck // the client notices
				client.expect(reply)
			}
			w.awaitOrigins(keptOrigins)
			each := (int(memoryInUse()) - int(before)) / count
			if t.Logf("%d bytes a connection", each); each > limit {
				t.Errorf("want at most %d", limit)
			}
		})
	}
}

func TestASubjectKeepsFewIdleOriginsForHTTP2Clients(t *testing.T) {
	const kept = 16
	w := newWeb(t, intercept.Config{})
	w.setVault(secret, bearer, "api.test")
	w.serve(func(http.ResponseWriter, *http.Request) {}, "h2")
	var client *http.Transport
	for range kept + 2 {
		client = w.http2Client()
		_, _, err := fetch(client, newRequest(t, http.MethodGet, "/", nil))
		must(t, err)
	}
	w.awaitOrigins(kept)
	if reply, _, err := fetch(client, newRequest(t, http.MethodGet, "/", nil)); err != nil || reply.StatusCode != http.StatusOK {
		t.Errorf("after its origin connection was closed, a client got %s, %v", reply.Status, err)
	}
}

func TestALongReplyKeepsNoReplacedRules(t *testing.T) {
	const begun = "HTTP/1.1 200 OK\r\n\r\none"
	w, client, origin := boundPair(t, bearer)
	client.send(request("api.test"))
	origin.expect(get("/", "api.test", injected)).send(begun)
	client.expect(begun)
	subject, _ := w.Active(boxA)
	replaced := weak.Make(subject.Rules.Overlay)
	w.edit(func(*policy.Evaluator) {})
	eventually(t, "the replaced rules are freed", func() bool {
		runtime.GC()
		return replaced.Value() == nil
	})
}

func (w *web) awaitOrigins(want int) {
	w.t.Helper()
	eventually(w.t, "the number of origin connections settles", func() bool {
		open := 0
		for _, c := range w.server.conns.all() {
			open += len(c.openOrigins())
		}
		return open == want
	})
}

// chain stands in for a chained proxy. It writes the target where a real one writes CONNECT.
type chain struct{ tls *tls.Config }

func (chain) Addrs() []netip.AddrPort {
	return []netip.AddrPort{netip.MustParseAddrPort("198.51.100.1:3128")}
}

func (c chain) Tunnel(_ context.Context, conn net.Conn, target string) (net.Conn, error) {
	if strings.HasPrefix(target, "refused.test") {
		return nil, io.ErrUnexpectedEOF
	}
	if c.tls != nil {
		conn = tls.Client(conn, c.tls)
	}
	_, err := io.WriteString(conn, target+"\n")
	return conn, err
}

func TestTheChainedProxy(t *testing.T) {
	for _, secure := range []bool{false, true} {
		var config *tls.Config
		if secure {
			config = &tls.Config{ServerName: "chain.test"}
		}
		w := newWeb(t, intercept.Config{}, func(s *Server) { s.cfg.Chain, s.chainDialer = chain{config}, s.dialer })
		accept := w.acceptPlain
		if secure {
			config.RootCAs, accept = w.originRoots, func() wire { return w.acceptTLS("chain.test") }
		}
		w.setPolicy(`{"egress":[{"action":"allow","target":"*.test"},{"action":"allow","target":"192.0.2.9"}]}`)
		w.setVault(secret, bearer, "api.test")
		w.publish("refused.test", "192.0.2.1", "192.0.2.2")
		w.publish("direct.test", "192.0.2.3")
		target, err := policy.ParseTarget("direct.test")
		must(t, err)
		var bypass policy.ListBuilder
		bypass.Add(target, "bypass", 1)
		w.edit(func(rules *policy.Evaluator) {
			rules.Pod.Interception.Chained, rules.Pod.Interception.ChainBypass = true, bypass.List()
		})

		client := w.open("", apiHTTP).send(request("other.test"))
		origin, data := accept().expect("other.test:80\n"+request("other.test")), noise(2<<20)
		go io.WriteString(origin, data) //nolint:errcheck // the client notices
		client.expect(data)
		must(t, client.Conn.(peer).CloseWrite())
		origin.expectEnd()
		origin.send("last").Close()
		client.expect("last").expectEnd()

		w.open("", "192.0.2.9:80").send(request("unlisted.example"))
		accept().expect("192.0.2.9:80\n")
		w.open("", "192.0.2.9:80").send(request("direct.test")) // the address is not the name's
		accept().expect("direct.test:80\n")
		w.open("", apiHTTP).send(request("api.test"))
		accept().expect("api.test:80\n" + get("/", "api.test", injected))
		w.passes(boxA, apiHTTP, request("direct.test"))
		w.passes(boxA, "192.0.2.9:22", "\x00ping")
		w.refuses(boxA, apiHTTP, request("refused.test"))
		const through = "198.51.100.1:3128"
		w.wantDialled(through, through, through, through, "192.0.2.3:80", "192.0.2.9:22", through)
	}
}
