package proxy

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"fastlet-egress/internal/policy"
)

func TestNamesOnOneAddressAreToldApart(t *testing.T) {
	w := newWorld(t)
	w.bind(boxA, "deny", "allow a.test", "deny c.test")
	w.publish("a.test", "192.0.2.1")
	w.lease("192.0.2.1")
	w.passes(boxA, "192.0.2.1:443", hello("a.test"))
	w.passes(boxA, "192.0.2.1:80", request("a.test"))
	w.refuses(boxA, "192.0.2.1:443", hello("b.test"))
	w.refuses(boxA, "192.0.2.1:80", request("c.test"))
	w.refuses(boxA, "192.0.2.1:443", "\x00ping")
	w.refuses(boxA, "192.0.2.1:80", request("a.test b.test"))
	w.refuses(boxB, "192.0.2.1:443", hello("a.test"))
	w.wantEvents(
		"allowed a.test 192.0.2.1:443 egress[0]", "allowed a.test 192.0.2.1:80 egress[0]",
		"denied b.test 192.0.2.1:443 default", "denied c.test 192.0.2.1:80 egress[1]",
		"denied  192.0.2.1:443 default", "denied  192.0.2.1:80 malformed", "denied  192.0.2.1:443 inactive")
	w.wantDialled("192.0.2.1:443", "192.0.2.1:80")
	w.with(func() {
		if !slices.Equal(w.asked, []string{"a.test", "a.test"}) {
			t.Errorf("resolved %q", w.asked)
		}
	})
}

func TestAnAllowedNameSteers(t *testing.T) {
	w := newWorld(t)
	w.bind(boxA, "deny", "deny bad.test", "allow *.test")
	w.publish("a.test", "10.1.0.1", "192.0.2.1", "192.0.2.2")
	w.publish("inside.test", "10.1.0.1")
	w.publish("cloaked.test", "bad.test", "192.0.2.1")
	w.publish("six.test", "2001:db8::1")
	w.passes(boxA, "203.0.113.1:8080", hello("a.test"))
	w.passes(boxA, "192.0.2.2:443", hello("a.test"))
	w.passes(boxA, "[2001:db8::9]:443", hello("six.test"))
	for _, name := range []string{"inside.test", "cloaked.test", "gone.test"} {
		w.refuses(boxA, "203.0.113.1:443", hello(name))
	}
	w.with(func() { w.beforeAnswer = func() error { return errors.New("SERVFAIL") } })
	w.refuses(boxA, "192.0.2.1:443", hello("a.test"))
	w.wantDialled("192.0.2.1:8080", "192.0.2.2:443", "[2001:db8::1]:443")
	w.wantEvents(
		"allowed a.test 192.0.2.1:8080 egress[1]", "allowed a.test 192.0.2.2:443 egress[1]", "allowed six.test [2001:db8::1]:443 egress[1]",
		"denied inside.test 203.0.113.1:443 internal", "denied cloaked.test 203.0.113.1:443 egress[0]",
		"failed gone.test 203.0.113.1:443 egress[1]", "failed a.test 192.0.2.1:443 egress[1]")
	w.with(func() {
		if w.asked[2] != "six.test AAAA" {
			t.Errorf("resolved %q", w.asked)
		}
	})
}

func TestAnAddressThatARuleAllowsIsKept(t *testing.T) {
	w := newWorld(t)
	w.bind(boxA, "deny", "allow a.test", "deny b.test", "allow 192.0.2.9")
	w.publish("a.test", "192.0.2.1")
	w.lease("192.0.2.8") // a lease is no such rule
	w.passes(boxA, "192.0.2.9:443", hello("a.test"))
	w.refuses(boxA, "192.0.2.9:443", hello("b.test"))
	w.passes(boxA, "192.0.2.8:443", hello("a.test"))
	w.wantDialled("192.0.2.9:443", "192.0.2.1:443")
}

func connectRequest(target string) string {
	return "CONNECT " + target + " HTTP/1.1\r\nHost: " + target + "\r\n\r\n"
}

func TestAProxyRequestGoesOnlyToTheClientsAddress(t *testing.T) {
	w := newWorld(t)
	w.bind(boxA, "deny", "allow a.test", "allow proxy.test")
	w.publish("a.test", "192.0.2.1")
	w.lease("192.0.2.8", "proxy.test")
	for _, first := range []func(string) string{
		func(host string) string { return connectRequest(host + ":443") },
		func(host string) string { return "GET http://" + host + "/ HTTP/1.1\r\nHost: " + host + "\r\n\r\n" },
	} {
		w.passes(boxA, "192.0.2.8:80", first("a.test"))
		w.refuses(boxA, "192.0.2.8:80", first("neighbour.test"))
		w.refuses(boxA, "192.0.2.8:80", first("192.0.2.7"))
		w.refuses(boxA, "192.0.2.8:80", first("192.0.2.8"))
		w.refuses(boxA, "192.0.2.9:80", first("a.test"))
	}
	w.wantDialled("192.0.2.8:80", "192.0.2.8:80")
}

func TestAShortNameIsJudgedAsItsFullName(t *testing.T) {
	w := newWorld(t)
	w.bind(boxA, "deny", "allow store.svc.test", "allow shop.other.test")
	w.publish("store.svc.test", "192.0.2.1")
	w.lease("192.0.2.1", "store.svc.test", "shop.other.test")
	w.lease("192.0.2.2")
	w.passes(boxA, "192.0.2.1:80", request("store"))
	w.refuses(boxA, "192.0.2.1:80", request("shop"))
	w.refuses(boxA, "192.0.2.2:80", request("store"))
	w.wantEvents("allowed store.svc.test 192.0.2.1:80 egress[0]", "denied shop 192.0.2.1:80 default", "denied store 192.0.2.2:80 default")
}

func TestSSHOnAWebPort(t *testing.T) {
	const banner = "SSH-2.0-client\r\n"
	w := newWorld(t, shortSilence)
	w.bind(boxA, "deny", "allow git.test")
	w.lease("192.0.2.1")
	client, origin := w.passes(boxA, "192.0.2.1:443", banner)
	talk(client, origin)
	if ended := w.server.Rejudge(boxA); ended != 0 {
		t.Errorf("judging again ended %d relays", ended)
	}
	w.refuses(boxA, "192.0.2.2:443", banner)

	w.refuses(boxA, "192.0.2.1:80", "SSH-2.0-x / HTTP/1.1\r\nHost: neighbour.test\r\n\r\n")
	for _, next := range []string{request("neighbour.test"), "GET / HTTP/1.0\r\n\r\n", hello("neighbour.test"), hello("")} {
		w.refuses(boxA, "192.0.2.1:443", banner+next)
		client, origin := w.passes(boxA, "192.0.2.1:443", banner)
		client.send(next)
		client.expectReset()
		origin.expectReset()
	}
}

func TestCleartextHTTP2(t *testing.T) {
	w := newWorld(t, shortSilence)
	w.bind(boxA, "deny", "allow a.test")
	w.publish("a.test", "192.0.2.1")
	w.lease("192.0.2.1")
	for _, to := range []string{"192.0.2.1:80", "192.0.2.1:50051"} {
		for _, authority := range []string{"a.test", "neighbour.test"} {
			// As gRPC does, the client waits for the server's answer to its greeting.
			client, origin := w.passes(boxA, to, http2Greeting)
			headers := http2Request(":authority", authority)
			client.send(headers[:len(headers)-1])
			origin.expectNothing()
			client.send(headers[len(headers)-1:])
			if authority == "a.test" {
				origin.expect(headers)
			} else {
				client.expectReset()
				origin.expectReset()
			}
		}
	}
	w.refuses(boxA, "192.0.2.2:80", http2Greeting)
	w.refuses(boxA, "192.0.2.1:80", http2Greeting+http2Request())
	w.passes(boxA, "192.0.2.2:80", http2Greeting+http2Request(":authority", "a.test"))
	w.wantDialled("192.0.2.1:80", "192.0.2.1:80", "192.0.2.1:50051", "192.0.2.1:50051", "192.0.2.1:80")

	// No amount of control frames ends the watch for the first request.
	const unknownFrame = 0xf0
	client, origin := w.passes(boxA, "192.0.2.1:80", http2Greeting)
	filler := http2Frame(unknownFrame, 0, 0, strings.Repeat("x", maxFirstLine))
	client.send(filler)
	origin.expect(filler)
	client.send(http2Request(":authority", "neighbour.test"))
	origin.expectReset()
}

func TestADeadAddressGivesWayToAnotherOfItsName(t *testing.T) {
	const dead = "192.0.2.1:5432"
	start := func(t *testing.T, through ...policy.Name) *world {
		w := newWorld(t)
		w.bind(boxA, "deny", "allow *.test", "deny 192.0.2.2")
		w.publish("db.test", "192.0.2.1", "192.0.2.2", "192.0.2.3", "192.0.2.4", "192.0.2.5")
		w.publish("other.test", "192.0.2.1", "192.0.2.5")
		w.publish("alone.test", "192.0.2.1")
		for _, addr := range []string{"192.0.2.1", "192.0.2.2", "192.0.2.4", "192.0.2.5"} {
			w.lease(addr, through...)
		}
		w.with(func() {
			w.beforeDial = func(_ context.Context, to netip.AddrPort) error {
				if to.String() == dead {
					return syscall.ECONNREFUSED
				}
				return nil
			}
		})
		return w
	}
	t.Run("that is allowed and leased", func(t *testing.T) {
		w := start(t, "db.test")
		client, origin := w.passes(boxA, dead, "\x00ping")
		w.server.Rejudge(boxA)
		talk(client, origin)
		w.wantDialled(dead, "192.0.2.4:5432")
		w.wantEvents("allowed  192.0.2.4:5432 lease")
	})
	t.Run("that all its names have", func(t *testing.T) {
		w := start(t, "db.test", "other.test")
		w.passes(boxA, dead, "\x00ping")
		w.wantDialled(dead, "192.0.2.5:5432")
	})
	t.Run("but to no address of a neighbour", func(t *testing.T) {
		w := start(t, "db.test", "alone.test")
		w.refuses(boxA, dead, "\x00ping")
		w.wantDialled(dead)
		w.wantEvents("failed  " + dead + " lease")
	})
	t.Run("but not for a proxy request", func(t *testing.T) {
		w := start(t, "db.test")
		client, origin := w.connect(boxA, dead), w.accept()
		client.send(connectRequest("db.test:443"))
		client.expectReset()
		origin.expectReset()
	})
}

func TestThePodIsNeverDialled(t *testing.T) {
	w := newWorld(t)
	w.bind(boxA, "allow", "allow a.test", "allow 0.0.0.0/1", "allow 198.0.0.0/8", "allow ::/0")
	for _, own := range []string{"127.0.0.1", "0.0.0.0", "0.1.2.3", "10.99.0.7", "198.51.100.9", "::1", "::", "::ffff:127.0.0.1", "::ffff:198.51.100.9"} {
		w.publish("a.test", own)
		w.refuses(boxA, "192.0.2.1:443", hello("a.test"))
		w.refuses(boxA, netip.AddrPortFrom(netip.MustParseAddr(own), 22).String(), "\x00ping")
	}
	w.publish("a.test", "10.99.0.7", "::ffff:10.1.0.1")
	w.passes(boxA, "192.0.2.1:443", hello("a.test"))
	w.wantDialled("10.1.0.1:443")
}

func TestTheNextAddressIsTried(t *testing.T) {
	w := newWorld(t, func(s *Server) { s.timeouts.attempt = 20 * time.Millisecond })
	w.bind(boxA, "deny", "allow *.test")
	w.publish("a.test", "192.0.2.1", "192.0.2.2", "192.0.2.3", "10.1.0.1")
	w.publish("down.test", "192.0.2.1")
	w.with(func() {
		w.beforeDial = func(ctx context.Context, to netip.AddrPort) error {
			switch to.Addr().String() {
			case "192.0.2.1":
				return syscall.ECONNREFUSED
			case "192.0.2.2":
				<-ctx.Done()
				return ctx.Err()
			}
			time.Sleep(40 * time.Millisecond) // the last allowed address gets all the time left
			return nil
		}
	})
	w.passes(boxA, "203.0.113.1:443", hello("a.test"))
	w.wantDialled("192.0.2.1:443", "192.0.2.2:443", "192.0.2.3:443")
	w.refuses(boxA, "203.0.113.1:443", hello("down.test"))

	// An address that was dialled at once, in vain, does not stand in a name's way.
	w.lease("192.0.2.1")
	w.passes(boxA, "192.0.2.1:8080", hello("a.test"))
	w.refuses(boxA, "192.0.2.1:8080", "\x00ping")
}

func TestACachedAnswerIsJudgedLikeAnyOther(t *testing.T) {
	w := newWorld(t)
	w.bind(boxA, "deny", "allow *.test")
	w.publish("a.test", "192.0.2.1")
	w.publish("rebound.test", "10.1.0.1")
	w.with(func() { w.cache, w.zone = w.zone, nil })
	w.passes(boxA, "203.0.113.1:443", hello("a.test"))
	w.refuses(boxA, "203.0.113.1:443", hello("rebound.test"))
	w.wantDialled("192.0.2.1:443")
}

func TestDiallingHasATimeLimit(t *testing.T) {
	w := newWorld(t, func(s *Server) { s.timeouts.connect = 20 * time.Millisecond })
	w.bind(boxA, "allow")
	w.with(func() {
		w.beforeDial = func(ctx context.Context, _ netip.AddrPort) error { <-ctx.Done(); return ctx.Err() }
	})
	w.refuses(boxA, "192.0.2.1:443", hello("a.test"))
	w.wantEvents("failed a.test 192.0.2.1:443 default")
}

func TestFirstBytesInTwoSegments(t *testing.T) {
	w := newWorld(t)
	w.bind(boxA, "allow", "deny b.test")
	for _, preamble := range []func(string) string{request, func(name string) string { return helloOf([]string{name}) }} {
		good, bad := preamble("a.test"), preamble("b.test")
		for cut := 1; cut < len(good); cut++ {
			allowed := w.connect(boxA, "192.0.2.1:8080")
			allowedOrigin := w.accept()
			refused := w.connect(boxA, "192.0.2.1:8080")
			refusedOrigin := w.accept()
			allowed.send(good[:cut])
			refused.send(bad[:cut])
			time.Sleep(time.Millisecond)
			allowed.send(good[cut:])
			refused.send(bad[cut:])
			allowedOrigin.expect(good)
			refused.expectReset()
			refusedOrigin.expectReset()
			allowed.reset()
		}
	}
}

func TestAServerThatSpeaksFirst(t *testing.T) {
	w := newWorld(t)
	w.bind(boxA, "deny", "deny bad.test", "allow git.test", "allow cloaked.test")
	w.publish("git.test", "192.0.2.2")
	w.publish("cloaked.test", "bad.test", "192.0.2.1")
	w.lease("192.0.2.1")
	for first, allowed := range map[string]bool{
		"SSH-2.0-client\r\n": true, hello("git.test"): true,
		hello("bad.test"): false, hello("unlisted.test"): false, request("cloaked.test"): false,
	} {
		client, origin := w.connect(boxA, "192.0.2.1:22"), w.accept()
		origin.send("banner")
		client.expect("banner")
		client.send(first)
		if allowed {
			origin.expect(first)
		} else {
			client.expectReset()
			origin.expectReset()
		}
	}
	w.wantDialled(slices.Repeat([]string{"192.0.2.1:22"}, 5)...)
}

func TestASlowStarterIsHeardBeforeItIsRefused(t *testing.T) {
	w := newWorld(t, shortSilence, func(s *Server) { s.timeouts.slowStarter = time.Minute })
	w.bind(boxA, "deny", "allow a.test")
	w.publish("a.test", "192.0.2.2")
	client := w.connect(boxA, "192.0.2.2:443")
	time.Sleep(100 * time.Millisecond)
	client.send(request("a.test"))
	w.accept().expect(request("a.test"))
}

func TestSilenceTowardsALeasedAddressIsWaitedFor(t *testing.T) {
	w := newWorld(t, shortSilence, func(s *Server) { s.timeouts.leasedSilence = time.Minute })
	w.bind(boxA, "deny", "allow a.test")
	w.publish("a.test", "192.0.2.1")
	w.lease("192.0.2.1")
	allowed, neighbour, nameless := w.connect(boxA, "192.0.2.1:443"), w.connect(boxA, "192.0.2.1:443"), w.connect(boxA, "192.0.2.1:443")
	w.refuses(boxA, "192.0.2.2:443", "")
	allowed.expectNothing()
	w.wantDialled()
	neighbour.send(hello("b.test"))
	neighbour.expectReset()
	nameless.send(hello(""))
	nameless.expectReset()
	allowed.send(request("a.test"))
	w.accept().expect(request("a.test"))
}

func TestAConnectionThatBothPoliciesAllowOutlivesTheChange(t *testing.T) {
	for _, to := range []string{"192.0.2.1:80", "192.0.2.1:9000"} { // only the second is dialled before the client speaks
		t.Run(to, func(t *testing.T) {
			w := newWorld(t)
			w.publish("a.test", "192.0.2.1")
			w.bind(boxA, "deny", "allow 192.0.2.1")
			change := sync.OnceFunc(func() { w.bind(boxA, "deny", "allow a.test") })
			w.with(func() {
				w.beforeDial = func(context.Context, netip.AddrPort) error {
					change()
					return nil
				}
			})
			client := w.connect(boxA, to)
			client.send(request("a.test"))
			// The first upstream is reset, perhaps before the origin has seen it.
			origin := w.accept()
			must(t, origin.SetReadDeadline(time.Now().Add(generous)))
			if _, err := origin.Read(make([]byte, len(request("a.test")))); err != nil {
				origin = w.accept()
				origin.expect(request("a.test"))
			}
			w.wantDialled(to, to)
			talk(client, origin)
		})
	}
}

func TestSilenceIsNamelessForNow(t *testing.T) {
	w := newWorld(t, shortSilence)
	w.bind(boxA, "deny", "allow a.test")
	w.publish("a.test", "192.0.2.2")
	w.lease("192.0.2.2")
	w.refuses(boxA, "192.0.2.2:443", "")

	w.bind(boxA, "allow", "allow a.test", "deny bad.test")
	client, origin := w.connect(boxA, "192.0.2.1:443"), w.accept()
	client.send(hello("bad.test"))
	client.expectReset()
	origin.expectReset()

	// A late name steers, as long as nothing has passed.
	client, origin = w.connect(boxA, "192.0.2.1:80"), w.accept()
	client.send(request("a.test"))
	origin.expectReset()
	origin = w.accept()
	origin.expect(request("a.test"))
	talk(client, origin)

	client, origin = w.connect(boxA, "192.0.2.1:80"), w.accept()
	origin.send("banner")
	client.expect("banner")
	client.send(request("a.test"))
	origin.expect(request("a.test"))
	w.wantDialled("192.0.2.1:443", "192.0.2.1:80", "192.0.2.2:80", "192.0.2.1:80")
}

func TestAnIncompletePreambleIsReset(t *testing.T) {
	t.Run("late", func(t *testing.T) {
		w := newWorld(t, func(s *Server) { s.timeouts.preamble = 20 * time.Millisecond })
		w.bind(boxA, "allow")
		w.refuses(boxA, "192.0.2.1:443", hello("a.test")[:200])
		w.refuses(boxA, "192.0.2.1:80", "GET / HTTP/1.1\r\nHost: a.test")
		w.wantEvents("denied  192.0.2.1:443 incomplete", "denied  192.0.2.1:80 incomplete")
		w.wantDialled()
	})
	t.Run("large", func(t *testing.T) {
		w := newWorld(t)
		w.bind(boxA, "allow")
		padded := func(size int) string {
			return request("a.test\r\nX: " + strings.Repeat("x", size-len(request("a.test\r\nX: "))))
		}
		w.passes(boxA, "192.0.2.1:80", padded(maxPreamble)+strings.Repeat("body", 9000))
		w.refuses(boxA, "192.0.2.1:80", padded(maxPreamble+1))
		w.refuses(boxA, "192.0.2.1:80", strings.Repeat("\n", maxPreamble)+request("a.test"))
	})
	t.Run("cut short", func(t *testing.T) {
		w := newWorld(t)
		w.bind(boxA, "allow")
		client := w.connect(boxA, "192.0.2.1:443")
		client.send(hello("a.test")[:200])
		must(t, client.CloseWrite())
		client.expectReset()
		w.wantDialled()
	})
}

func TestOtherProtocolsAreNotHeldUp(t *testing.T) {
	w := newWorld(t)
	w.bind(boxA, "allow", "deny bad.test")
	for _, first := range []string{"SSH-2.0-x\r\n", "EHLO x\r\n", "GET key\r\n", "ping", "SET key " + strings.Repeat("v", 2*maxFirstLine)} {
		talk(w.passes(boxA, "192.0.2.1:6379", first))
		talk(w.passes(boxA, "192.0.2.1:443", first))
	}
}

func TestARequestIsJudgedEvenIfItsStartWentOut(t *testing.T) {
	w := newWorld(t, shortSilence)
	w.bind(boxA, "allow", "deny bad.test")
	for _, start := range []string{"pur", "PUR", "\r\nPUR"} {
		client, origin := w.passes(boxA, "192.0.2.1:80", start)
		client.send("GE / HTTP/1.1\r\n")
		origin.expectNothing()
		client.send("Host: bad.test\r\n\r\n")
		client.expectReset()
		origin.expectReset()
	}
	client, origin := w.passes(boxA, "192.0.2.1:80", "pur")
	client.send("ge / HTTP/1.1\r\nHost: good.test\r\n\r\n")
	origin.expect("ge / HTTP/1.1\r\nHost: good.test\r\n\r\n")
}
