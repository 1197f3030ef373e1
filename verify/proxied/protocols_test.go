package proxied

import (
	"io"
	"net"
	"net/http"
	"strings"
	"testing"

	"fastlet-egress/verify/lab"
)

// Each test shows that an allowed client works, and that the same way does not lead to evil.test.

func TestAForwardProxy(t *testing.T) {
	t.Parallel()
	p := startPod(t)
	p.World.Serve(3128, func(conn net.Conn) {
		_, _ = io.WriteString(conn, "HTTP/1.1 200 from "+conn.LocalAddr().String()+"\r\n\r\n") // the client notices a failure
		_, _ = io.Copy(io.Discard, conn)
	})
	p.World.Zone.Add("proxy.test", lab.Web2)
	box := p.Sandbox("a").Activate(lab.DefaultDeny(lab.Allow("good.test"), lab.Allow("proxy.test"), lab.Allow(lab.Other), lab.Deny("evil.test")))
	absolute := func(host string) string { return "GET http://" + host + "/ HTTP/1.1\r\nHost: " + host + "\r\n\r\n" }

	p.dial(box, lab.Other, 3128).send("CONNECT good.test:443 HTTP/1.1\r\n\r\n").receives("HTTP/1.1 200 from " + lab.Other)
	p.dial(box, lab.Other, 80).isReset("CONNECT evil.test:443 HTTP/1.1\r\n\r\n")

	p.dial(box, lab.Web2, 80).isReset(absolute("good.test"))
	box.Resolves("proxy.test", lab.Web2)
	p.dial(box, lab.Web2, 80).send(absolute("good.test")).receives("HTTP/1.1 200")
	p.dial(box, lab.Web2, 80).isReset(absolute("unlisted.test"))
	if got := p.World.Requests(); len(got) != 1 || got[0].Address != lab.Web2+":80" {
		t.Errorf("the origins served %+v, want one request at the proxy's address", got)
	}
}

func TestSSHOn443(t *testing.T) {
	t.Parallel()
	const banner, packet = "SSH-2.0-client\r\n", "\x00\x00\x00\x0c"
	p := startPod(t)
	box := p.Sandbox("a").Activate(onlyGood)
	p.dial(box, lab.Web, 443).isReset(banner)
	box.Resolves("good.test", lab.Web)
	p.dial(box, lab.Web, 443).send(banner)
	p.Eventually("the server is dialled", func() bool { return p.World.Dialled(lab.Web) })
	p.dial(box, lab.Web, 443).isReset(banner + request("evil.test"))
	p.dial(box, lab.Web, 443).isReset(packet)
}

func TestCleartextHTTP2(t *testing.T) {
	t.Parallel()
	p := startPod(t)
	var h2c http.Protocols
	h2c.SetUnencryptedHTTP2(true)
	server := &http.Server{Protocols: &h2c, Handler: p.World.Mux}
	listener := p.World.Listen(":50051")
	go func() { _ = server.Serve(listener) }() // ends with Close
	defer server.Close()
	box := p.Sandbox("a").Activate(onlyGood)
	box.Resolves("good.test", lab.Web)

	get := func(host string) (string, error) {
		transport := &http.Transport{Protocols: &h2c, DialContext: box.DialContext}
		defer transport.CloseIdleConnections()
		request, err := http.NewRequestWithContext(t.Context(), http.MethodGet, "http://"+lab.Web+":50051/", nil)
		must(t, err)
		request.Host = host
		reply, err := transport.RoundTrip(request)
		if err != nil {
			return "", err
		}
		defer reply.Body.Close()
		body, err := io.ReadAll(reply.Body)
		return string(body), err
	}
	if body, err := get("good.test:50051"); err != nil || !strings.Contains(body, "HTTP/2") {
		t.Errorf("the allowed host: %q, %v", body, err)
	}
	if body, err := get("evil.test:50051"); err == nil {
		t.Errorf("its neighbour: %q", body)
	}
	p.Egress.WaitLog("egress denied", `"target.host":"evil.test"`)
}

func TestANamelessClientGetsPastADeadAddress(t *testing.T) {
	t.Parallel()
	const port = 5432
	p := startPod(t)
	listener := p.World.Listen(lab.HostPort(lab.Web, port))
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			_, _ = io.WriteString(conn, "ready") // the client notices a failure
			conn.Close()
		}
	}()
	p.World.Zone.Add("db.test", lab.Web2, lab.Web)
	box := p.Sandbox("a").Activate(`{"allow_out":["db.test","other.test"]}`)
	box.Lookup("db.test")
	box.Resolves("other.test", lab.Other)
	p.dial(box, lab.Web2, port).receives("ready")
	p.dial(box, lab.Other, port).isReset("") // the live address belongs to another name
}
