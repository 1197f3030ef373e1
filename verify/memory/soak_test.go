//go:build memory

package memory

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/miekg/dns"

	"fastlet-egress/verify/lab"
)

// TestNoisyNeighbours runs sandboxes of every kind of noise at once, at 256 MiB
// and 500m, while the rules are edited and the daemon is killed. Nothing that the
// quiet sandboxes do is retried, and all of it must succeed.
func TestNoisyNeighbours(t *testing.T) {
	skipIfShort(t)
	cycles, stretch, ofEachKind := 1, 4*time.Second, 1
	if os.Getenv("SOAK") == "1" {
		cycles, stretch, ofEachKind = 12, 10*time.Second, 2
	}
	rules := withFeed(feed(50_000, address))
	rules["keep.leases"] = "true" // or an edit could come between a lookup and its connection
	rules["flow.log"] = "true"
	p := newPod(t, lab.Limits{Memory: memoryLimit, MilliCPU: 500})
	p.ConfigMap.Publish(rules)
	p.start()
	p.activate(p.quiet, everyName)
	relayed := p.activate(p.Sandbox("relayed"), proxiedPolicy)

	s := newSoak(p)
	defer s.stop()
	p.quiet.Resolves(quietName, lab.Web)
	s.watch("an open TCP connection", often, echoOver(p.quiet.Open("tcp", lab.Web, 443), 1000))
	datagrams, err := p.quiet.DialContext(t.Context(), "udp", lab.HostPort(lab.Web, lab.UDPPort)) // Open would lengthen conntrack's timeouts
	must(t, err)
	t.Cleanup(func() { datagrams.Close() })
	s.watch("fragmented datagrams", often, echoOver(datagrams, 3000))
	s.watchWhileUp(p.quiet, "a lookup and a connection", often, func(n int) error { return resolveAndConnect(p.quiet, n) })
	s.watchWhileUp(relayed, "a request through the proxy", withinPortMinimum, func(n int) error {
		session, err := relayed.Visit(fmt.Sprintf("r%d.test", n), lab.Web, 443)
		if err == nil {
			session.Close()
		}
		return err
	})
	injected := p.activate(p.Sandbox("injected"), everyName)
	injected.PutVault(lab.BearerVault(secret, quietName)).Want(http.StatusCreated)
	p.World.RequireBearer(quietName, secret)
	s.watchWhileUp(injected, "a request with a credential", withinPortMinimum, func(int) error {
		if reply := injected.Get("https://" + quietName); reply.Status != http.StatusOK {
			return errors.New(reply.String())
		}
		return nil
	})
	for _, kind := range slices.Concat(noises, p.decryptedNoises()) {
		s.addNoise(kind, ofEachKind)
	}
	close(s.begin)

	for cycle := 0; cycle < cycles && !t.Failed(); cycle++ {
		time.Sleep(stretch)
		rules[[]string{lab.DenyAlways, feedKey}[cycle%2]] += fmt.Sprintf("203.0.113.%d\n", 100+cycle)
		began := time.Now()
		loaded := p.publish(rules)
		t.Logf("the edit of cycle %d took %v (loaded: %t)", cycle, time.Since(began).Round(time.Millisecond), loaded)
		if !loaded && cycle%2 == 0 {
			t.Error("a one-line edit of deny.always was refused")
		}
		// A sandbox that comes late gets its part too.
		late := p.activate(p.Sandbox(fmt.Sprint("late", cycle)), proxiedPolicy)
		late.Served("late.test", lab.Web, 443)
		time.Sleep(stretch)
		s.whileDown(p.restart)
	}
	time.Sleep(stretch)
	s.stop()
	p.checkServing()
}

// soak runs the sandboxes' loops, each on a goroutine of its own, until stop.
type soak struct {
	*pod
	ctx     context.Context
	cancel  context.CancelFunc
	running sync.WaitGroup
	begin   chan struct{} // closed once all noisy sandboxes are bound

	// up is held for writing from a kill to the end of the replay, and for reading by what needs the daemon.
	up sync.RWMutex
}

func newSoak(p *pod) *soak {
	ctx, cancel := context.WithCancel(p.t.Context())
	return &soak{pod: p, ctx: ctx, cancel: cancel, begin: make(chan struct{})}
}

func (s *soak) stop() {
	s.cancel()
	s.running.Wait()
}

func (s *soak) whileDown(restart func()) {
	s.up.Lock()
	defer s.up.Unlock()
	restart()
}

// The pauses between a quiet sandbox's calls.
const (
	often             = 50 * time.Millisecond
	withinPortMinimum = 130 * time.Millisecond // the noise can leave it 512 source ports, each held for 65 s
)

// watch repeats what a quiet sandbox does, and fails the test at the first error.
func (s *soak) watch(what string, between time.Duration, do func(n int) error) {
	s.running.Go(func() {
		n := 0
		for ; pause(s.ctx, between); n++ {
			if err := do(n); err != nil {
				s.t.Errorf("%s, number %d: %v", what, n, err)
				return
			}
		}
		s.t.Logf("%s: %d times", what, n)
	})
}

// latestEvents gives the daemon's reasons. Its log is mostly about the noise.
func (s *soak) latestEvents(box *lab.Sandbox) string {
	return s.API.Get("/_egress/v1/events?tail=1&subject=" + box.UID).String()
}

// watchWhileUp is watch for what needs the daemon. It also logs the longest time that one call took.
func (s *soak) watchWhileUp(box *lab.Sandbox, what string, between time.Duration, do func(n int) error) {
	var longest time.Duration
	s.t.Cleanup(func() { s.t.Logf("%s: at most %v", what, longest.Round(time.Millisecond)) })
	s.watch(what, between, func(n int) error {
		s.up.RLock()
		defer s.up.RUnlock()
		began := time.Now()
		err := do(n)
		longest = max(longest, time.Since(began))
		if err != nil { // a restart may follow at once, and would lose the events
			return fmt.Errorf("%w\n%s", err, s.latestEvents(box))
		}
		return nil
	})
}

// addNoise binds sandboxes of one kind, and logs how many of their rounds got anything done.
func (s *soak) addNoise(kind noise, sandboxes int) {
	s.t.Helper()
	var rounds atomic.Int64
	for n := range sandboxes {
		box := s.Sandbox(fmt.Sprint(kind.name, n))
		if kind.policy != "" {
			s.activate(box, kind.policy)
		}
		if strings.HasPrefix(kind.name, decryptedPrefix) {
			box.PutVault(substitutingVault).Want(http.StatusCreated)
		}
		s.running.Go(func() {
			select {
			case <-s.begin:
			case <-s.ctx.Done():
			}
			for number := 0; pause(s.ctx, 200*time.Millisecond); number++ {
				if kind.round(s.ctx, box, number) {
					rounds.Add(1)
				}
			}
		})
	}
	s.t.Cleanup(func() {
		s.t.Logf("noise of %s: %d rounds", kind.name, rounds.Load())
		// In the short run, a heavy kind can be refused from start to end.
		if rounds.Load() == 0 && os.Getenv("SOAK") == "1" && !s.t.Failed() {
			s.t.Errorf("the noise of %s never got through, so it proves nothing", kind.name)
		}
	})
}

// echoOver sends a numbered block, which must come back whole.
func echoOver(conn net.Conn, size int) func(n int) error {
	return func(n int) error {
		block, back := bytes.Repeat([]byte{byte(n)}, size), make([]byte, size)
		_ = conn.SetDeadline(time.Now().Add(lab.Patience)) // fails only once closed
		if _, err := conn.Write(block); err != nil {
			return err
		}
		if _, err := io.ReadFull(conn, back); err != nil {
			return err
		}
		if !bytes.Equal(back, block) {
			return fmt.Errorf("block %d came back as block %d", block[0], back[0])
		}
		return nil
	}
}

// resolveAndConnect uses a name with an address of its own, so that it needs a new lease.
func resolveAndConnect(box *lab.Sandbox, n int) error {
	answer, err := box.Exchange("udp", lab.Gateway, lab.Query(fmt.Sprintf("%d.%s", n, singleDomain), dns.TypeA), lab.Patience)
	if err != nil {
		return err
	}
	if len(answer.Addresses()) != 1 {
		return fmt.Errorf("the lookup got %s %v", answer.Code(), answer.Addresses())
	}
	if outcome := box.TCP(answer.Addresses()[0], 443); outcome != lab.Passes {
		return fmt.Errorf("the connection to %s: %s", answer.Addresses()[0], outcome)
	}
	return nil
}
