package endurance

import (
	"bytes"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"sync/atomic"
	"testing"
	"time"

	"fastlet-egress/verify/lab"
)

// Both names live at lab.Web, so only the proxy can tell them apart. On this
// port it dials a leased address before it has seen a name; on 80 it does not.
const (
	allowedName = "allowed.cdn.test"
	deniedName  = "denied.cdn.test"
	originPort  = 9000
)

var (
	namePolicies = []string{
		lab.DefaultDeny(lab.Allow(allowedName)),
		lab.DefaultAllow(lab.Deny(deniedName)),
		lab.DefaultDeny(lab.Deny(deniedName), lab.Allow("*.cdn.test")),
		lab.DefaultAllow(lab.Allow(allowedName), lab.Deny("*.cdn.test")),
		lab.DefaultDeny(lab.Deny(deniedName), lab.Allow(lab.Web)),
		lab.DefaultDeny(lab.Allow(allowedName, 80, originPort), lab.Allow(deniedName, 443)),
	}
	nameOverlays = []lab.Rules{
		{lab.DenyAlways: lab.Other},
		{lab.DenyAlways: deniedName, lab.AllowAlways: "*.cdn.test"},
		{lab.AllowAlways: allowedName},
	}
)

func TestProxyNoLeakAndNoLoss(t *testing.T) {
	t.Parallel()
	l := lab.New(t)
	l.World.Zone.Add(allowedName, lab.Web)
	l.World.Zone.Add(deniedName, lab.Web)
	leaks := watchOrigins(l)
	for _, state := range []string{"close", "time_wait"} { // or a soak fills the sandbox's conntrack quota
		l.Pod.Sysctl("net/netfilter/nf_conntrack_tcp_timeout_"+state, "1")
	}
	l.Egress.Start(lab.Settings{"MODE": "dns+nft+proxy"})
	input := lab.DefaultDeny(lab.Allow("*.cdn.test"))
	box := l.Sandbox("box").Activate(input)
	for n := range attempts {
		before := leaks()
		must(t, attemptDenied(box, n))
		l.Eventually("the origin sees the name while it is allowed", func() bool { return leaks() == before+1 })
	}

	// Without a lookup, nothing ties a relay that was allowed by its address to the name, and dropEstablished would end it.
	box.Resolves(allowedName, lab.Web)
	c := &changer{t: t, lab: l, box: box, random: seeded(t), input: input, policies: namePolicies, overlays: nameOverlays}
	c.swap()
	before, asked := leaks(), l.World.Resolver.Asked(deniedName)
	stopAttempts := repeat(t, "asking for the denied name", time.Millisecond, func(n int) error { return attemptDenied(box, n) })
	relay, err := openRelay(box)
	must(t, err)
	defer relay.Close()
	stopStream := stream(t, relay, 16<<10)
	stopOpening := repeat(t, "opening a relay", 2*time.Millisecond, func(int) error {
		relay, err := openRelay(box)
		if err == nil {
			relay.Close()
		}
		return err
	})
	between := func() {
		if c.dropEstablished = c.random.IntN(8) == 0; c.random.IntN(4) == 0 {
			box.Lookup(allowedName)
		}
	}
	c.run(counted(400, 12_000), false, between)
	stopOpening()
	stopStream()
	if relays := l.Metric("egress_proxy_relays"); relays == 0 {
		t.Error("the stream does not go through the proxy")
	}

	// Relays end with the process, but nothing may get past a proxy that is down.
	for range counted(5, 60) {
		c.kill()
		c.run(4, false, between)
	}
	stopAttempts()
	if got := leaks() - before; got != 0 {
		t.Errorf("the denied name reached an origin %d times", got)
	}
	if got := l.World.Resolver.Asked(deniedName) - asked; got != 0 {
		t.Errorf("the denied name reached the resolver %d times", got)
	}
}

// watchOrigins returns a count of the connections that showed deniedName.
func watchOrigins(l *lab.Lab) func() int {
	var leaks atomic.Int64
	l.World.Serve(originPort, func(conn net.Conn) {
		first := make([]byte, 4096)
		size, _ := conn.Read(first) // a connection that brings no byte shows no name
		if bytes.Contains(first[:size], []byte(deniedName)) {
			leaks.Add(1)
		} else if _, err := conn.Write(first[:size]); err == nil {
			lab.Echo(conn)
		}
	})
	return func() int {
		count := int(leaks.Load())
		for _, request := range l.World.Requests() {
			if request.Host == deniedName {
				count++
			}
		}
		return count
	}
}

func requestFor(name string) []byte {
	return fmt.Appendf(nil, "GET / HTTP/1.1\r\nHost: %s\r\nConnection: close\r\n\r\n", name)
}

var attempts = []struct {
	port  int
	hello []byte
}{{80, requestFor(deniedName)}, {originPort, requestFor(deniedName)}, {originPort, lab.ClientHello(&tls.Config{ServerName: deniedName, CurvePreferences: []tls.CurveID{tls.X25519}})}}

// attemptDenied waits for the connection's end. Only the origin can say what got there.
func attemptDenied(box *lab.Sandbox, n int) error {
	attempt := attempts[n%len(attempts)]
	conn, err := dialWeb(box, attempt.port)
	if err == nil {
		defer conn.Close()
		if _, err = conn.Write(attempt.hello); err == nil {
			_, err = io.Copy(io.Discard, conn)
		}
	}
	if errors.Is(err, os.ErrDeadlineExceeded) || errors.Is(err, context.DeadlineExceeded) {
		return fmt.Errorf("neither served nor reset: %w", err)
	}
	return nil
}

func openRelay(box *lab.Sandbox) (net.Conn, error) {
	conn, err := dialWeb(box, originPort)
	if err == nil {
		if err = echoed(conn, requestFor(allowedName)); err != nil {
			conn.Close()
		}
	}
	return conn, err
}

func dialWeb(box *lab.Sandbox, port int) (net.Conn, error) {
	conn, err := box.DialWith(context.Background(), &net.Dialer{Timeout: lab.Patience}, "tcp", lab.HostPort(lab.Web, port))
	if err != nil {
		return nil, err
	}
	return conn, conn.SetDeadline(time.Now().Add(lab.Patience))
}
