package proxy

import (
	"io"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"fastlet-egress/internal/budget"
)

// sendForever sends from one peer until the test ends.
func sendForever(t *testing.T, from peer) {
	var sender sync.WaitGroup
	sender.Go(func() {
		var err error
		for chunk := make([]byte, 1<<20); err == nil; {
			_, err = from.Write(chunk)
		}
	})
	t.Cleanup(func() {
		from.Close()
		sender.Wait()
	})
}

// queued is the payload that the kernel holds in the sockets of all relays.
func (w *world) queued() (total budget.Bytes) {
	for _, c := range w.server.conns.all() {
		c.mu.Lock()
		for _, s := range []*socket{c.client, c.upstream} {
			for _, queue := range []uint{unix.SIOCINQ, unix.SIOCOUTQ} {
				total += budget.Bytes(s.query(func(fd int) (int, error) { return unix.IoctlGetInt(fd, queue) }))
			}
		}
		c.mu.Unlock()
	}
	return total
}

func (w *world) awaitStall() {
	w.t.Helper()
	eventually(w.t, "the queues stop growing", func() bool {
		before := w.queued()
		time.Sleep(100 * time.Millisecond)
		return before > 0 && w.queued() == before
	})
}

// growBuffers moves bytes at full speed until the buffers are large enough for splice.
func (w *world) growBuffers(from, to peer) {
	w.t.Helper()
	before, data := w.server.buffers.quota.InUse(), noise(1<<20)
	eventually(w.t, "the buffers grow", func() bool {
		wait := from.sendInBackground(data)
		to.expect(data)
		wait()
		return w.server.buffers.quota.InUse()-before >= int(2*splicingFrom)
	})
}

func TestStalledRelaysHoldNoMoreThanTheyAreCharged(t *testing.T) {
	for what, grow := range map[string]bool{"with small buffers": false, "with large buffers": true} {
		t.Run(what, func(t *testing.T) {
			memory := poolMemory()
			w := newWorld(t, configured(Config{Memory: memory}), func(s *Server) {
				if !grow {
					s.buffers.perSubject = 0
				}
			})
			w.bind(boxA, "allow")
			client, origin := w.passes(boxA, "192.0.2.1:80", request("a.test"))
			if grow {
				w.growBuffers(client, origin)
				w.growBuffers(origin, client)
			}
			sendForever(t, client)
			sendForever(t, origin)
			w.awaitStall()
			charged := 4*smallBuffer + budget.Bytes(w.server.buffers.quota.InUse())
			if queued := w.queued(); queued > charged || memory.Held() < charged {
				t.Errorf("the kernel holds %s, the quota %s and the account %s", queued, charged, memory.Held())
			}
		})
	}
}

func TestIdleBuffersAreGivenBackWhenMemoryIsShort(t *testing.T) {
	memory := poolMemory()
	w := newWorld(t, configured(Config{Memory: memory}), func(s *Server) { s.timeouts.review = 50 * time.Millisecond })
	w.bind(boxA, "allow")
	client, origin := w.passes(boxA, "192.0.2.1:80", request("a.test"))
	for range 2 {
		w.growBuffers(origin, client)
		ballast := budget.Cost{Heap: memory.Most() / 2}
		memory.Force(ballast)
		eventually(t, "the buffers are given back", func() bool { return w.server.buffers.quota.InUse() == 0 })
		memory.Release(ballast)
		c := w.server.conns.all()[0]
		c.mu.Lock()
		size := option(t, c.upstream, unix.SOL_SOCKET, unix.SO_RCVBUF)
		c.mu.Unlock()
		if size != int(smallBuffer) {
			t.Fatalf("the receive buffer has %d bytes", size)
		}
	}
}

func TestARelayCountsUntilItsLastBytesAreDelivered(t *testing.T) {
	w, client, origin := openRelay(t)
	w.growBuffers(origin, client)
	must(t, client.SetReadBuffer(16<<10))
	must(t, client.CloseWrite())
	origin.expectEOF()

	// Fill the client's receive buffer, until bytes wait in the proxy's send queue.
	c, sent := w.server.conns.all()[0], 0
	eventually(t, "bytes wait for the client", func() bool {
		origin.send(noise(16 << 10))
		sent += 16 << 10
		time.Sleep(time.Millisecond)
		return c.client.unsent() > 0
	})
	origin.Close()
	eventually(t, "both directions have ended", func() bool { return c.halvesClosed.Load() == 2 })
	time.Sleep(20 * time.Millisecond)
	if c.client.unsent() == 0 || w.server.relays.InUse() != 1 {
		t.Errorf("%d bytes wait, in %d relays", c.client.unsent(), w.server.relays.InUse())
	}
	must(t, client.SetReadBuffer(1<<20))
	if got, err := io.Copy(io.Discard, client); int(got) != sent || err != nil {
		t.Errorf("got %d of %d bytes: %v", got, sent, err)
	}
	w.awaitRelays(0)
}
