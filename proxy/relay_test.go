package proxy

import (
	"crypto/rand"
	"io"
	"strings"
	"sync"
	"testing"

	"github.com/prometheus/client_golang/prometheus/testutil"
	"golang.org/x/sys/unix"
)

func openRelay(t testing.TB) (w *world, client, origin peer) {
	w = newWorld(t)
	w.bind(boxA, "allow")
	client, origin = w.passes(boxA, "192.0.2.1:80", request("a.test"))
	return w, client, origin
}

func (w *world) pipesLent() int {
	w.server.pools.pipes.mu.Lock()
	defer w.server.pools.pipes.mu.Unlock()
	return w.server.pools.pipes.lent
}

func (w *world) lendPipes(n int) {
	w.server.pools.pipes.mu.Lock()
	defer w.server.pools.pipes.mu.Unlock()
	w.server.pools.pipes.lent += n
}

// sendInBackground returns a function that waits for the send to end.
func (p peer) sendInBackground(data string) (wait func()) {
	var sender sync.WaitGroup
	sender.Go(func() { _, _ = io.WriteString(p, data) })
	return sender.Wait
}

func noise(size int) string {
	data := make([]byte, size)
	_, _ = rand.Read(data)
	return string(data)
}

func TestHalfCloseKeepsTheOtherDirection(t *testing.T) {
	for what, pipesTaken := range map[string]int{"splice": 0, "with no pipe to be had": maxPipes} {
		t.Run(what, func(t *testing.T) {
			w, client, origin := openRelay(t)
			w.lendPipes(pipesTaken)
			defer w.lendPipes(-pipesTaken)
			for _, way := range [][2]peer{{client, origin}, {origin, client}} {
				data := noise(4 << 20)
				wait := way[0].sendInBackground(data)
				way[1].expect(data)
				wait()
				eventually(t, "the idle relay holds no pipe", func() bool { return w.pipesLent() == pipesTaken })
				must(t, way[0].CloseWrite())
				way[1].expectEOF()
			}
			w.awaitRelays(0)
			m := w.server.metrics
			if sent, received := testutil.ToFloat64(m.sent), testutil.ToFloat64(m.received); int(sent) != 4<<20+len(request("a.test")) || int(received) != 4<<20+len("reply") {
				t.Errorf("counted %v bytes sent and %v received", sent, received)
			}
		})
	}
}

func TestAClientThatOnlyListens(t *testing.T) {
	w := newWorld(t)
	w.bind(boxA, "allow")
	client := w.connect(boxA, "192.0.2.1:443")
	must(t, client.CloseWrite())
	origin := w.accept()
	origin.expectEOF()
	origin.send("all of it")
	origin.Close()
	client.expect("all of it")
	client.expectEOF()
}

func TestResetsArePassedOn(t *testing.T) {
	t.Run("from the client", func(t *testing.T) {
		_, client, origin := openRelay(t)
		client.reset()
		origin.expectReset()
	})
	t.Run("after last words", func(t *testing.T) {
		_, client, origin := openRelay(t)
		origin.send("413")
		origin.reset()
		client.expect("413")
		client.expectReset()
	})
	t.Run("after a half-close", func(t *testing.T) {
		w, client, origin := openRelay(t)
		must(t, client.CloseWrite())
		origin.expectEOF()
		client.reset()
		w.awaitRelays(0)
	})
	t.Run("to a stalled sender", func(t *testing.T) {
		w, client, origin := openRelay(t)
		wait := client.sendInBackground(strings.Repeat("x", 32<<20))
		eventually(t, "the upload is spliced", func() bool { return w.pipesLent() == 1 })
		origin.send("413")
		origin.reset()
		client.expect("413")
		wait()
		w.awaitRelays(0)

		// What was left in that relay's pipe must not turn up in the next one.
		client, origin = w.passes(boxA, "192.0.2.1:80", request("a.test"))
		data := noise(1 << 20)
		defer client.sendInBackground(data)()
		origin.expect(data)
	})
}

func TestUrgentDataDoesNotStallASplice(t *testing.T) {
	_, client, origin := openRelay(t)
	data := noise(1 << 20)
	raw, err := client.SyscallConn()
	must(t, err)
	var sender sync.WaitGroup
	defer sender.Wait()
	sender.Go(func() {
		_, _ = io.WriteString(client, data)
		_ = raw.Write(func(fd uintptr) bool { return !wouldBlock(unix.Send(int(fd), []byte("!"), unix.MSG_OOB)) })
		_, _ = io.WriteString(client, "after")
	})
	origin.expect(data + "after")
}
