// Package proxied tests the TCP proxy and allow_out policies through the real
// daemon and kernel.
package proxied

import (
	"context"
	"io"
	"net"
	"testing"
	"time"

	"fastlet-egress/verify/lab"
)

func TestMain(m *testing.M) { lab.Main(m) }

// pod is a lab in which good.test and evil.test share the address lab.Web, as on a CDN.
type pod struct {
	*lab.Lab
	t *testing.T
}

func newPod(t *testing.T) pod {
	t.Helper()
	return stage(t, lab.New(t))
}

func stage(t *testing.T, l *lab.Lab) pod {
	l.World.Zone.Add("good.test", lab.Web)
	l.World.Zone.Add("evil.test", lab.Web)
	l.World.Zone.Add("other.test", lab.Other)
	l.Egress.Capabilities = lab.NetAdminOnly
	l.Egress.Settings["MODE"] = "dns+nft+proxy"
	return pod{l, t}
}

func startPod(t *testing.T, settings ...lab.Settings) pod {
	t.Helper()
	p := newPod(t)
	p.Egress.Start(settings...)
	return p
}

var onlyGood = lab.DefaultDeny(lab.Allow("good.test"))

func (p pod) awaitRelays(count int) {
	p.t.Helper()
	p.Eventually("the proxy holds the expected number of relays", func() bool { return p.Metric("egress_proxy_relays") == float64(count) })
}

// raw is a connection on which a test writes its own bytes.
type raw struct {
	*net.TCPConn
	t *testing.T
}

func (p pod) dial(box *lab.Sandbox, address string, port int) raw {
	p.t.Helper()
	ctx, cancel := context.WithTimeout(p.t.Context(), lab.Patience)
	defer cancel()
	conn, err := box.DialContext(ctx, "tcp", lab.HostPort(address, port))
	must(p.t, err)
	p.t.Cleanup(func() { conn.Close() })
	must(p.t, conn.SetDeadline(time.Now().Add(lab.Patience)))
	return raw{conn.(*net.TCPConn), p.t}
}

func (c raw) send(text string) raw {
	c.t.Helper()
	_, err := io.WriteString(c, text)
	must(c.t, err)
	return c
}

func (c raw) receives(want string) raw {
	c.t.Helper()
	got := make([]byte, len(want))
	if n, err := io.ReadFull(c, got); err != nil || string(got) != want {
		c.t.Fatalf("received %q, %v; want %q", got[:n], err, want)
	}
	return c
}

// isReset sends text, and wants a reset with nothing before it.
func (c raw) isReset(text string) {
	c.t.Helper()
	if _, err := io.WriteString(c, text); lab.IsReset(err) {
		return
	}
	if got, err := io.ReadAll(c); len(got) > 0 || !lab.IsReset(err) {
		c.t.Fatalf("after %.60q: received %q, %v; want a reset", text, got, err)
	}
}

func request(host string) string { return "GET / HTTP/1.1\r\nHost: " + host + "\r\n\r\n" }

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
