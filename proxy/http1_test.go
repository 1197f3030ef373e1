package proxy

import (
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"

	"fastlet-egress/proxy/intercept"
)

const (
	apiHTTPS, apiHTTP = "192.0.2.1:443", "192.0.2.1:80"

	injected = "Authorization: Bearer " + secret + "\r\n"
	ok       = "HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"
)

func get(path, host string, fields ...string) string {
	return "GET " + path + " HTTP/1.1\r\nHost: " + host + "\r\n" + strings.Join(fields, "") + "\r\n"
}

func post(fields ...string) string {
	return "POST / HTTP/1.1\r\nHost: api.test\r\n" + strings.Join(fields, "") + "\r\n"
}

// boundPair returns both ends of a decrypted connection that has carried one request.
func boundPair(t *testing.T, auth string) (w *web, client, origin wire) {
	w = newWeb(t, intercept.Config{})
	w.setVault(secret, auth, "api.test")
	const unbound = "OPTIONS * HTTP/1.1\r\nHost: api.test\r\n\r\n"
	client = w.open("api.test", apiHTTPS).send(unbound)
	origin = w.acceptTLS("api.test").expect(unbound).send(ok)
	client.expect(ok)
	return w, client, origin
}

func TestARequestAndItsReplyGoAsTheyCame(t *testing.T) {
	w, client, origin := boundPair(t, bearer)
	const odd = "GET //a/./b%2fc{}?x=%;y HTTP/1.1\r\nzeta: 1\r\nhOST: API.test:443\r\nPragma: no-cache\r\nAlpha: \r\nzeta: 2\r\nContent-Length: 0\r\n"
	client.send(odd + "\r\n")
	const reply = "HTTP/1.1 299 Fine\r\nb: 1\r\nA: 2\r\ncontent-length: 6\r\n\r\n<html>"
	origin.expect(odd + injected + "\r\n").send(reply)
	client.expect(reply)

	client.send(get("/echo?q", "api.test", "authorization: mine\r\n", "Authorization: again\r\n", "Connection: keep-alive, Authorization\r\n"))
	origin.expect(get("/echo?q", "api.test", "authorization: Bearer "+secret+"\r\n", "Connection: keep-alive\r\n"))
	origin.send("HTTP/1.1 103 Hints\r\nLink: " + secret + "\r\n\r\nHTTP/1.1 401 Not " + secret + "\r\nTransfer-Encoding: chunked\r\n\r\n0\r\nEcho: " + secret + "\r\n\r\n")
	client.expect("HTTP/1.1 103 Hints\r\nLink: [REDACTED]\r\n\r\nHTTP/1.1 401 Not [REDACTED]\r\nTransfer-Encoding: chunked\r\n\r\n0\r\nEcho: [REDACTED]\r\n\r\n")

	const head, length = "HEAD / HTTP/1.1\r\nHost: api.test\r\n\r\n", "HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n"
	client.send(head + get("/pipelined", "api.test", "Connection: close\r\n"))
	origin.expect(head).send(length).expect(get("/pipelined", "api.test", "Connection: close\r\n", injected)).send(ok)
	if !client.expect(length + ok).expectEnd() {
		t.Error("the connection did not end in good order")
	}
	w.wantRequests("299 GET //a/./b%2fc{} egress[0] [api]", "401 GET /echo egress[0] [api]", "200 GET /pipelined egress[0] [api]")
	client.Close()
	w.awaitRelays(0)
}

func TestAmbiguousRequestsNeverReachTheOrigin(t *testing.T) {
	w := newWeb(t, intercept.Config{})
	w.setVault(secret, bearer, "api.test")
	smuggled := "0\r\n\r\n" + get("/smuggled", "api.test")
	for request, status := range map[string]int{
		post("Content-Length: 0\r\n", "Content-Length: 50\r\n") + smuggled:          400,
		post("Content-Length: 50\r\n", "Transfer-Encoding: chunked\r\n") + smuggled: 400,
		post("Content-Length: +5\r\n") + smuggled:                                   400,
		post("Content-Length : 5\r\n") + smuggled:                                   400,
		post("Transfer-Encoding: gzip, chunked\r\n") + smuggled:                     400,
		post("X: 1\rContent-Length: 5\r\n") + smuggled:                              400,
		post("Host: other.test\r\n"):                                                400,
		"POST / HTTP/1.0\r\nHost: api.test\r\nTransfer-Encoding: chunked\r\n\r\n":   400,
		get("/a\rb", "api.test"):                                                    400,
		get("/", "\uff41pi.test"):                                                   400,
		get("/", "api.test:x@other.test", "Connection: close\r\n"):                  421,
		get("https://other.test/", "api.test", "Connection: close\r\n"):             421,
		get("https://user:password@api.test/", "api.test"):                          400,
		get("/a b", "api.test"):                                                     400,
		get("/%zz", "api.test"):                                                     400,
		get("https://api.test@other.test/", "api.test"):                             400,
		"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n":                                          400,
		connectRequest("api.test:443"):                                              403,
		get("/v1/%2e%2e/admin", "api.test", "Connection: close\r\n"):                403,
		get("/", "other.test", "Connection: close\r\n"):                             421,
		"GET / HTTP/1.0\r\n\r\n":                                                    421,
		post(strings.Repeat("X: 1\r\n", 600)):                                       431,
		post("X: " + strings.Repeat("x", 70<<10) + "\r\n"):                          431,
	} {
		w.open("api.test", apiHTTPS).send(request).expectRefusal(status, "").expectEnd()
	}
	w.wantDialled()
}

func TestBodiesStreamBothWays(t *testing.T) {
	_, client, origin := boundPair(t, bearer)
	const chunked, expect = "Transfer-Encoding: chunked\r\n", "Expect: 100-continue\r\n"
	client.send(post(chunked, expect))
	origin.expect(post(chunked, expect, injected)).send("HTTP/1.1 100 Continue\r\n\r\n")
	client.expect("HTTP/1.1 100 Continue\r\n\r\n").send("3;ext\r\none\r\n")
	origin.expect("3\r\none\r\n").send("HTTP/1.1 200 OK\r\nContent-Length: 6\r\n\r\none")
	client.expect("HTTP/1.1 200 OK\r\nContent-Length: 6\r\n\r\none").send("0\r\nSum: 1\r\n\r\n")
	origin.expect("0\r\nSum: 1\r\n\r\n").send("two")
	client.expect("two")

	data := noise(8 << 20)
	length := fmt.Sprintf("Content-Length: %d\r\n", len(data))
	go io.WriteString(client, post(length)+data) //nolint:errcheck // the origin notices
	origin.expect(post(length, injected) + data)
	go func() {
		_, _ = io.WriteString(origin, "HTTP/1.1 200 OK\r\n\r\n"+data) // the client notices
		origin.Close()
	}()
	if !client.expect("HTTP/1.1 200 OK\r\n\r\n" + data).expectEnd() {
		t.Error("a reply that ends with the connection was reset")
	}
}

func TestABodyThatWasNotAskedForIsNotSentLater(t *testing.T) {
	_, client, origin := boundPair(t, bearer)
	client.send(post("Content-Length: 99\r\nExpect: 100-continue\r\n"))
	origin.expect(post("Content-Length: 99\r\nExpect: 100-continue\r\n", injected)).send(ok)
	client.expect(ok).expectEnd()
	origin.expectEnd()
}

func TestUpgrades(t *testing.T) {
	const websocket = "Connection: Upgrade\r\nUpgrade: websocket\r\n"
	const switched = "HTTP/1.1 101 Switching Protocols\r\n" + websocket + "\r\n"
	w, client, origin := boundPair(t, bearer)
	client.send(get("/", "api.test", "Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AA\r\n"))
	origin.expect(get("/", "api.test", injected)).send(switched)
	client.expectRefusal(http.StatusBadGateway, "switched protocols").expectEnd()

	// What follows a refused upgrade is the next request.
	client = w.open("api.test", apiHTTPS).send(get("/", "api.test", websocket) + get("/", "other.test"))
	origin = w.acceptTLS("api.test").expect(get("/", "api.test", websocket, injected)).send(ok)
	client.expect(ok).expectRefusal(http.StatusMisdirectedRequest, "")

	client.send(get("/", "api.test", websocket))
	origin.expect(get("/", "api.test", websocket, injected)).send(switched + "\x00first")
	client.expect(switched + "\x00first").send("\x00ping")
	origin.expect("\x00ping")
	must(t, client.Conn.(intercept.Conn).CloseWrite())
	origin.expectEnd()
	origin.send("\x00last").Close()
	client.expect("\x00last").expectEnd()
}

func TestPlaceholdersInABody(t *testing.T) {
	const auth = `{"type":"passthrough","substitutions":[{"credential":"key","placeholder":"KEY","in":["query","body"]}]}`
	w, client, origin := boundPair(t, auth)
	filled := post(fmt.Sprintf("Content-Length: %d\r\n", len(secret)+2)) + "k=" + secret
	for _, request := range []string{
		post("Content-Length: 5\r\n") + "k=KEY",
		post("Transfer-Encoding: chunked\r\n") + "3\r\nk=K\r\n2\r\nEY\r\n0\r\nSum: 1\r\n\r\n",
	} {
		client.send(request)
		origin.expect(filled).send(ok)
		client.expect(ok)
	}
	client.send(post("Content-Length: 5\r\nExpect: 100-continue\r\n")).expect("HTTP/1.1 100 Continue\r\n\r\n").send("k=KEY")
	origin.expect(filled).send(ok)
	client.expect(ok).send(get("/KEY?k=KEY", "api.test"))
	origin.expect(get("/KEY?k="+secret, "api.test")).send(ok)
	client.expect(ok)

	large := "KEY" + strings.Repeat("x", 2<<20)
	go fmt.Fprintf(client, "%s%x\r\n%s\r\n0\r\n\r\n", post("Transfer-Encoding: chunked\r\n"), len(large), large) // the origin notices
	request, err := http.ReadRequest(origin.in)
	must(t, err)
	if body, err := io.ReadAll(request.Body); err != nil || string(body) != large {
		t.Errorf("a body past the limit arrived changed, with %d bytes: %v", len(body), err)
	}
	w.wantRequests("200 POST / egress[0] [api]", "200 POST / egress[0] [api]", "200 POST / egress[0] [api]", "200 GET /KEY egress[0] [api]")
}

func TestRedactedBodies(t *testing.T) {
	w := newWeb(t, intercept.Config{RedactBodies: true})
	w.setVault(secret, bearer, "api.test")
	client := w.open("api.test", apiHTTPS).send(get("/", "api.test", "Range: bytes=0-3\r\nAccept-Encoding: gzip\r\n"))
	origin := w.acceptTLS("api.test").expect(get("/", "api.test", "Accept-Encoding: identity\r\n", injected))
	origin.send(fmt.Sprintf("HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\nis %s", len(secret)+4, secret[:4]))
	client.expect("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n3\r\nis \r\n")
	origin.send(secret[4:] + "!")
	client.expect("b\r\n[REDACTED]!\r\n0\r\n\r\n").send(get("/", "api.test"))
	origin.expect(get("/", "api.test", injected)).send("HTTP/1.1 200 OK\r\nContent-Encoding: gzip\r\nContent-Length: 2\r\n\r\nzz")
	client.expectRefusal(http.StatusBadGateway, "compressed")
}

func TestAnOriginsFailure(t *testing.T) {
	t.Run("is a 502 that quotes nothing", func(t *testing.T) {
		w, client, origin := boundPair(t, bearer)
		client.send(get("/", "api.test"))
		origin.expect(get("/", "api.test", injected)).send(secret + "\r\n\r\n")
		client.expectRefusal(http.StatusBadGateway, "the origin failed: the head is malformed, or the length of the body is ambiguous\n")
		w.wantRequests("502 GET / egress[0] [api]")
	})
	t.Run("within a body is a reset", func(t *testing.T) {
		_, client, origin := boundPair(t, bearer)
		client.send(get("/", "api.test"))
		origin.expect(get("/", "api.test", injected)).send("HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\npart").Close()
		if client.expect("HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\npart").expectEnd() {
			t.Error("the connection ended in good order")
		}
	})
	t.Run("between requests costs nothing", func(t *testing.T) {
		w, client, origin := boundPair(t, bearer)
		origin.Close()
		toOrigin := w.server.conns.all()[0].openOrigins()[0]
		toOrigin.mu.Lock()
		upstream := toOrigin.upstream
		toOrigin.mu.Unlock()
		eventually(t, "the proxy's socket has the close", func() bool { return !upstream.receiveQueueEmpty() })
		client.send(post("Content-Length: 1\r\n") + "x")
		w.acceptTLS("api.test").expect(post("Content-Length: 1\r\n", injected) + "x").send(ok)
		client.expect(ok)
	})
}

func TestAClientThatLeavesEndsItsRequest(t *testing.T) {
	w, client, origin := boundPair(t, bearer)
	client.send(get("/poll", "api.test"))
	origin.expect(get("/poll", "api.test", injected))
	client.Close()
	origin.expectEnd()
	origin.Close()
	w.awaitRelays(0)
}
