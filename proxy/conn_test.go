package proxy

import (
	"context"
	"net/netip"
	"sync"
	"testing"

	"github.com/prometheus/client_golang/prometheus/testutil"

	"fastlet-egress/internal/policy"
)

func TestRejudgeCutsOnlyWhatIsForbidden(t *testing.T) {
	w := newWorld(t)
	w.bind(boxA, "deny", "allow *.test")
	w.bind(boxB, "deny", "allow *.test")
	w.publish("kept.test", "192.0.2.1")
	w.publish("cut.test", "192.0.2.1")
	w.lease("192.0.2.1")
	w.lease("192.0.2.2")
	kept, keptOrigin := w.passes(boxA, "192.0.2.1:443", hello("kept.test"))
	cut, cutOrigin := w.passes(boxA, "192.0.2.1:443", hello("cut.test"))
	keptSSH, keptSSHOrigin := w.passes(boxA, "192.0.2.1:22", "SSH-2.0-x\n")
	cutSSH, cutSSHOrigin := w.passes(boxA, "192.0.2.2:22", "SSH-2.0-x\n")
	other, otherOrigin := w.passes(boxB, "192.0.2.1:443", hello("cut.test"))
	undecided := w.connect(boxA, "192.0.2.1:80")
	w.awaitRelays(6)

	w.bind(boxA, "deny", "allow kept.test")
	w.bind(boxB, "deny")
	w.with(func() {
		clear(w.leases)
		w.remembered[netip.MustParseAddr("192.0.2.1")] = policy.Lease{Open: true}
	})
	talk(cut, cutOrigin) // a change alone cuts nothing
	w.server.Rejudge(boxA)

	if left, count := len(w.server.conns.all()), testutil.ToFloat64(w.server.metrics.cut); left != 4 || count != 2 {
		t.Errorf("on return, %d relays are left and %v counted as cut", left, count)
	}
	for _, p := range []peer{cut, cutOrigin, cutSSH, cutSSHOrigin} {
		p.expectReset()
	}
	talk(kept, keptOrigin)
	talk(keptSSH, keptSSHOrigin)
	talk(other, otherOrigin)
	undecided.send(request("kept.test"))
	w.accept().expect(request("kept.test"))
	w.refuses(boxA, "192.0.2.1:22", "SSH-2.0-x\n") // what is only remembered opens nothing new
}

func TestRemovalAndRebindEndEverything(t *testing.T) {
	for what, change := range map[string]func(*world){
		"removal":  func(w *world) { w.with(func() { delete(w.subjects, boxA) }) },
		"rebind":   func(w *world) { w.rebind(boxA) },
		"shutdown": func(w *world) { w.stop() },
	} {
		t.Run(what, func(t *testing.T) {
			w := newWorld(t)
			w.bind(boxA, "allow")
			client, origin := w.passes(boxA, "192.0.2.1:443", hello("a.test"))
			silent := w.connect(boxA, "192.0.2.1:443")
			reached := make(chan struct{})
			w.with(func() {
				w.beforeDial = func(ctx context.Context, _ netip.AddrPort) error { close(reached); <-ctx.Done(); return ctx.Err() }
			})
			dialling := w.connect(boxA, "192.0.2.1:22")
			<-reached
			change(w)
			w.server.Rejudge(boxA)
			for _, p := range []peer{client, origin, silent, dialling} {
				p.expectReset()
			}
		})
	}
}

// Rejudge is never called here.
func TestNoConnectionStartsUnderTheOldPolicy(t *testing.T) {
	for what, c := range map[string]struct {
		change  func(*world)
		allowed bool
	}{
		"harmless":   {func(w *world) { w.bind(boxA, "deny", "allow *.test", "allow 192.0.2.0/24") }, true},
		"forbidding": {func(w *world) { w.bind(boxA, "deny") }, false},
		"rebind":     {func(w *world) { w.rebind(boxA) }, false},
	} {
		start := func(t *testing.T) *world {
			w := newWorld(t)
			w.bind(boxA, "deny", "allow a.test", "allow 192.0.2.2")
			w.publish("a.test", "192.0.2.1")
			return w
		}
		check := func(client, origin peer, first string) {
			if c.allowed {
				origin.expect(first)
			} else {
				client.expectReset()
				origin.expectReset()
			}
		}
		t.Run(what+" while resolving", func(t *testing.T) {
			w := start(t)
			w.with(func() { w.beforeAnswer = func() error { c.change(w); return nil } })
			if c.allowed {
				w.passes(boxA, "192.0.2.1:80", request("a.test"))
				return
			}
			w.refuses(boxA, "192.0.2.1:80", request("a.test"))
			w.wantDialled()
		})
		t.Run(what+" while dialling", func(t *testing.T) {
			w := start(t)
			w.with(func() { w.beforeDial = func(context.Context, netip.AddrPort) error { c.change(w); return nil } })
			client := w.connect(boxA, "192.0.2.1:80")
			client.send(request("a.test"))
			if c.allowed {
				w.accept().expect(request("a.test"))
				return
			}
			client.expectReset()
			// The reset replaces the handshake's last ACK, so the origin's first connection is the next one.
			w.with(func() { w.beforeDial = nil })
			w.bind(boxA, "allow")
			w.passes(boxA, "192.0.2.1:80", request("next.test"))
		})
		t.Run(what+" before late first bytes", func(t *testing.T) {
			w := start(t)
			client, origin := w.connect(boxA, "192.0.2.2:25"), w.accept()
			origin.send("220 hello\r\n")
			client.expect("220 hello\r\n")
			c.change(w)
			client.send("EHLO x\r\n")
			check(client, origin, "EHLO x\r\n")
		})
	}
}

func TestNothingSentAfterRejudgeArrives(t *testing.T) {
	w := newWorld(t)
	w.publish("a.test", "192.0.2.1")
	for range 30 {
		w.bind(boxA, "deny", "allow a.test")
		busy, origin := w.passes(boxA, "192.0.2.1:80", request("a.test"))
		cut := make(chan struct{})
		var sender sync.WaitGroup
		sender.Go(func() {
			for chunk := make([]byte, 64<<10); ; {
				select {
				case <-cut:
					_, _ = busy.Write([]byte{1})
					return
				default:
					_, _ = busy.Write(chunk)
				}
			}
		})
		origin.expect(string(make([]byte, 256<<10)))
		w.bind(boxA, "deny")
		w.server.Rejudge(boxA)
		close(cut)
		for chunk := make([]byte, 64<<10); ; {
			n, err := origin.Read(chunk)
			if n > 0 && chunk[n-1] != 0 {
				t.Fatal("a byte sent after Rejudge arrived")
			}
			if err != nil {
				if !isReset(err) {
					t.Fatalf("the origin got %v, want a reset", err)
				}
				break
			}
		}
		sender.Wait()
	}
}
