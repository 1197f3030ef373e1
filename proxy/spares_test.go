package proxy

import (
	"cmp"
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"net/http"
	"net/netip"
	"syscall"
	"testing"
	"time"

	"fastlet-egress/internal/budget"
	"fastlet-egress/internal/events"
	"fastlet-egress/internal/policy"
	"fastlet-egress/proxy/intercept"
)

var injectedRequest = get("/", "api.test", injected)

func boundWeb(t *testing.T, adjust ...func(*Server)) *web {
	w := newWeb(t, intercept.Config{Insecure: true}, adjust...)
	w.setVault(secret, bearer, "api.test", "other.test")
	return w
}

// leave ends the only client, and waits until the proxy has dealt with its origin connection.
func (w *web) leave(client wire) {
	w.t.Helper()
	client.Close()
	w.awaitRelays(0)
}

// leaveSpare has a client make one request to api.test and go. It returns the origin's end.
func (w *web) leaveSpare() wire {
	w.t.Helper()
	client := w.open("api.test", apiHTTPS).send(request("api.test"))
	origin := w.acceptTLS("api.test").expect(injectedRequest).send(ok)
	w.leave(client.expect(ok))
	return origin
}

func (w *web) wantSpares(want int) {
	w.t.Helper()
	if got := w.server.spares.quota.InUse(); got != want {
		w.t.Fatalf("%d spares, want %d", got, want)
	}
}

func TestASpareServesTheSubjectsNextClients(t *testing.T) {
	const post = "POST / HTTP/1.1\r\nHost: api.test\r\nContent-Length: 0\r\n"
	w := boundWeb(t)
	origin := w.leaveSpare()

	// A large reply makes the socket's buffers grow, and their charge has to follow the connection.
	large := fmt.Sprintf("HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s", 1<<20, noise(1<<20))
	client := w.open("api.test", apiHTTPS).send(request("api.test"))
	origin.expect(injectedRequest)
	go io.WriteString(origin, large) //nolint:errcheck // the client notices
	w.leave(client.expect(large))

	w.setVault("rotated", bearer, "api.test")
	const rotated = "Authorization: Bearer rotated\r\n"
	client = w.open("api.test", apiHTTPS).send(request("api.test"))
	origin.expect(get("/", "api.test", rotated)).send(ok)
	client.expect(ok).send(post + "\r\n")
	origin.expect(post + rotated + "\r\n").send(ok)
	client.expect(ok)
	w.wantDialled(apiHTTPS)
	w.wantSpares(0)

	w.setPolicy(`{}`)
	if ended := w.server.Rejudge(boxA); ended != 1 || origin.expectEnd() {
		t.Errorf("%d connections ended, want the one that took the spare", ended)
	}
}

func TestWhoGetsNoSpare(t *testing.T) {
	for what, c := range map[string]struct {
		change              func(*web)
		host, to, head, end string
	}{
		"another subject at the address": {change: func(w *web) {
			w.with(func() {
				subject := w.subjects[boxA]
				subject.UID = "box-b"
				w.subjects[boxA] = subject
			})
		}},
		"another activation":       {change: func(w *web) { w.rebind(boxA) }},
		"another name":             {host: "other.test"},
		"another port":             {to: "192.0.2.1:8443"},
		"a name that has moved":    {change: func(w *web) { w.publish("api.test", "192.0.2.2") }},
		"a POST":                   {head: "POST / HTTP/1.1\r\n"},
		"a request with a body":    {end: "Content-Length: 1\r\n"},
		"a request for an upgrade": {end: "Upgrade: websocket\r\n"},
	} {
		t.Run(what, func(t *testing.T) {
			w := boundWeb(t)
			w.leaveSpare()
			w.wantSpares(1)
			if c.change != nil {
				c.change(w)
			}
			host := cmp.Or(c.host, "api.test")
			head := cmp.Or(c.head, "GET / HTTP/1.1\r\n") + "Host: " + host + "\r\n" + c.end
			w.open(host, cmp.Or(c.to, apiHTTPS)).send(head + "\r\n")
			w.acceptTLS(policy.Name(host)).expect(head + injected + "\r\n")
		})
	}
}

func TestASpareIsJudgedLikeANewConnection(t *testing.T) {
	w := boundWeb(t)
	origin := w.leaveSpare()
	w.setPolicy(`{"egress":[{"action":"allow","target":"*.test"},{"action":"deny","target":"192.0.2.1"}]}`)
	w.open("api.test", "192.0.2.7:443").send(request("api.test")).expectRefusal(http.StatusForbidden, "egress[1]")
	w.server.Rejudge(boxA)
	origin.expectEnd()
}

func TestAnUnverifiedSpareGetsNoSecret(t *testing.T) {
	const unbound = "OPTIONS / HTTP/1.1\r\nHost: api.test\r\n\r\n"
	w := boundWeb(t)
	client := w.open("api.test", apiHTTPS).send(unbound)
	impostor := w.acceptTLS("other.test").expect(unbound).send(ok)
	w.leave(client.expect(ok))
	w.wantSpares(1)
	w.open("api.test", apiHTTPS).send(request("api.test"))
	impostor.expectEnd()
	w.acceptTLS("api.test").expect(injectedRequest)
}

func TestWhatLeavesNoSpare(t *testing.T) {
	const unbound, begun = "OPTIONS / HTTP/1.1\r\nHost: api.test\r\n", "HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\none"
	w := boundWeb(t)
	for _, c := range []struct{ fields, reply, after string }{
		{fields: "Authorization: NTLM TlRMTVNT\r\n", reply: ok},
		{fields: "authorization: negotiate YIIC\r\n", reply: ok},
		{fields: "Proxy-Authorization: Negotiate YIIC\r\n", reply: ok},
		{fields: "Connection: close\r\n", reply: ok},
		{reply: ok, after: ok},
		{reply: begun},
	} {
		client := w.open("api.test", apiHTTPS).send(unbound + c.fields + "\r\n")
		origin := w.acceptTLS("api.test").expect(unbound + c.fields + "\r\n").send(c.reply + c.after)
		client.expect(c.reply).Close()
		origin.expectEnd()
		origin.Close()
		w.awaitRelays(0)
		w.wantSpares(0)
	}
}

func TestAnOriginThatClosesASpareBreaksNoRequest(t *testing.T) {
	w := boundWeb(t)
	w.leaveSpare().Close()
	origin := w.leaveSpare()

	client := w.open("api.test", apiHTTPS).send(request("api.test"))
	origin.expect(injectedRequest).Close()
	origin = w.acceptTLS("api.test").expect(injectedRequest).send(ok)
	w.leave(client.expect(ok))

	// By now a second goroutine follows the client.
	client = w.open("api.test", apiHTTPS).send(request("api.test"))
	origin.expect(injectedRequest)
	time.Sleep(250 * time.Millisecond)
	origin.Close()
	origin = w.acceptTLS("api.test").expect(injectedRequest).send(ok)
	client.expect(ok).send(request("api.test"))
	origin.expect(injectedRequest).send(ok)
	w.leave(client.expect(ok))

	w.with(func() {
		w.beforeDial = func(context.Context, netip.AddrPort) error { return syscall.ECONNREFUSED }
	})
	client = w.open("api.test", apiHTTPS).send(request("api.test"))
	origin.expect(injectedRequest).Close()
	client.expectRefusal(http.StatusBadGateway, "connection refused")
}

func TestARequestIsNotRepeatedForAClientThatHasGone(t *testing.T) {
	w := boundWeb(t)
	origin := w.leaveSpare()
	client := w.open("api.test", apiHTTPS).send(request("api.test"))
	origin.expect(injectedRequest)
	client.Close()
	origin.expectEnd()
	origin.Close()
	w.awaitRelays(0)
	w.wantDialled(apiHTTPS)
}

func TestTheLimitsOfSpares(t *testing.T) {
	t.Run("time", func(t *testing.T) {
		w := boundWeb(t, func(s *Server) { s.timeouts.spare = time.Millisecond })
		w.leaveSpare().expectEnd()
		w.wantSpares(0)
	})
	t.Run("memory", func(t *testing.T) {
		memory := poolMemory()
		w := boundWeb(t, configured(Config{Memory: memory}))
		origin := w.leaveSpare()
		w.wantSpares(1)
		w.server.Rejudge(boxA)
		origin.expectEnd()
		memory.Force(budget.Cost{Heap: memory.Most() / 2})
		w.leaveSpare().expectEnd()
	})
	t.Run("number", func(t *testing.T) {
		w := boundWeb(t)
		var clients []wire
		for range maxSparesPerSubject + 1 {
			client := w.open("api.test", apiHTTPS).send(request("api.test"))
			w.acceptTLS("api.test").expect(injectedRequest).send(ok)
			clients = append(clients, client.expect(ok))
		}
		for _, client := range clients {
			client.Close()
		}
		w.awaitRelays(0)
		w.wantSpares(maxSparesPerSubject)
	})
}

func TestASpareThroughTheChainedProxy(t *testing.T) {
	config := &tls.Config{ServerName: "chain.test"}
	w := boundWeb(t, func(s *Server) { s.cfg.Chain, s.chainDialer = chain{config}, s.dialer })
	config.RootCAs = w.originRoots
	w.leaveSpare() // a direct one, which must not get round the chained proxy
	w.edit(func(rules *policy.Evaluator) { rules.Pod.Interception.Chained = true })

	client := w.open("api.test", apiHTTPS).send(request("api.test"))
	tunnel := w.acceptTLS("chain.test").expect("api.test:443\n")
	origin := w.wire(tls.Server(tunnel.Conn, w.originConfig("api.test"))).expect(injectedRequest).send(ok)
	w.leave(client.expect(ok))
	client = w.open("api.test", apiHTTPS).send(request("api.test"))
	origin.expect(injectedRequest).send(ok)
	client.expect(ok)
	w.wantDialled(apiHTTPS, "198.51.100.1:3128")
}

func TestEachClientOfASpareIsAFlowWithItsOwnBytes(t *testing.T) {
	w := boundWeb(t)
	origin := w.leaveSpare()
	first := w.history.Flows(events.FlowQuery{}).Flows[0]
	client := w.open("api.test", apiHTTPS).send(request("api.test"))
	origin.expect(injectedRequest).send(ok)
	w.leave(client.expect(ok))
	const recordOverhead = 22
	sent, received := int(first.Sent)+len(injectedRequest)+recordOverhead, int(first.Received)+len(ok)+recordOverhead
	w.wantFlows(fmt.Sprint("api.test ", apiHTTPS, " 2 ", sent, " ", received))
}
