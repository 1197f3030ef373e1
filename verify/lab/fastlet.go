package lab

import (
	"context"
	"encoding/json"
	"net/http"
	"slices"
	"sync"
	"time"
)

// callLimit is how long the Fastlet waits for any one call.
const callLimit = 5 * time.Second

// Fastlet drives the daemon as the real one does. It probes the status, and each
// good probe retries what is unfinished, without limit. A failed probe or a new
// instance has every binding replayed with the hooks that it had reached.
//
// One goroutine probes and one per sandbox makes its calls, until Stop.
type Fastlet struct {
	t      T
	api    *Client
	ctx    context.Context
	cancel context.CancelFunc
	wg     sync.WaitGroup

	mu       sync.Mutex
	instance string // empty while the daemon is not healthy
	probes   int
	bindings map[string]*binding
}

// binding is what a sandbox should have, and how much of it was acknowledged.
type binding struct {
	wake, done chan struct{}

	sandbox   Sandbox
	policy    *string
	hooks     []string
	version   int // counts the events that void a call in flight
	bound     bool
	hooksSent int
	removed   bool
	last      Reply
}

// Fastlet starts a stand-in that probes at this period; the real one's is a second.
func (l *Lab) Fastlet(period time.Duration) *Fastlet { return l.FastletFor(l.API, period) }

// FastletFor is Fastlet for a handler at another address.
func (l *Lab) FastletFor(api *Client, period time.Duration) *Fastlet {
	f := &Fastlet{t: l.t, api: api, bindings: map[string]*binding{}}
	f.ctx, f.cancel = context.WithCancel(context.Background())
	f.wg.Go(func() {
		tick := time.NewTicker(period)
		defer tick.Stop()
		for f.ctx.Err() == nil {
			f.probe()
			select {
			case <-tick.C:
			case <-f.ctx.Done():
			}
		}
	})
	l.t.Cleanup(f.Stop)
	return f
}

// Stop ends all calls. The end of the test does too.
func (f *Fastlet) Stop() {
	f.cancel()
	f.wg.Wait()
}

// Create takes a sandbox through its binding and both hooks, and waits for that.
func (f *Fastlet) Create(s *Sandbox, policy string) *Sandbox {
	f.t.Helper()
	f.Bind(s, policy)
	f.Reach(s, RuntimeReady)
	f.Reach(s, DataPlaneReady)
	f.awaitAcknowledged(0)
	return s
}

// Bind sets or changes a sandbox's input, without waiting. A change sends no hooks.
func (f *Fastlet) Bind(s *Sandbox, policy string) { f.bind(s, &policy) }

// BindNull takes the input away. A later one comes with its hooks again.
func (f *Fastlet) BindNull(s *Sandbox) { f.bind(s, nil) }

func (f *Fastlet) bind(s *Sandbox, policy *string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	b := f.bindings[s.UID]
	if b == nil {
		b = &binding{wake: make(chan struct{}, 1), done: make(chan struct{})}
		f.bindings[s.UID] = b
		f.wg.Go(func() { f.deliver(b) })
	}
	if b.sandbox.Fence != s.Fence {
		b.hooks, b.hooksSent = nil, 0
	} else {
		s.Generation++
	}
	if policy == nil {
		b.hooksSent = 0
	}
	b.sandbox, b.policy, b.bound = *s, policy, false
	b.version++
	b.nudge()
}

// Reach notes that a bound sandbox has come to a hook, without waiting.
func (f *Fastlet) Reach(s *Sandbox, hook string) {
	f.t.Helper()
	f.mu.Lock()
	defer f.mu.Unlock()
	b := f.bindings[s.UID]
	if b == nil {
		f.t.Fatalf("lab: sandbox %s reached %s before Bind", s.UID, hook)
		return
	}
	if !slices.Contains(b.hooks, hook) {
		b.hooks = append(b.hooks, hook)
		b.nudge()
	}
}

// Remove forgets the sandbox and sends REMOVE_BINDING once, whatever comes of it.
func (f *Fastlet) Remove(s *Sandbox) Reply {
	f.mu.Lock()
	b := f.bindings[s.UID]
	delete(f.bindings, s.UID)
	if b != nil {
		b.removed = true
		b.nudge()
	}
	f.mu.Unlock()
	if b != nil {
		<-b.done
	}
	return f.call(http.MethodPost, ActionsPath, s.Envelope("REMOVE_BINDING"))
}

// Settle waits for a new good probe, and until every call is acknowledged.
// After a restart of the daemon, that is the end of the replay.
func (f *Fastlet) Settle() {
	f.t.Helper()
	f.mu.Lock()
	fresh := f.probes + 2 // the next to finish may have begun already
	f.mu.Unlock()
	f.awaitAcknowledged(fresh)
}

func (f *Fastlet) awaitAcknowledged(probes int) {
	f.t.Helper()
	var obstacle string
	settled := poll(func() bool {
		f.mu.Lock()
		defer f.mu.Unlock()
		for uid, b := range f.bindings {
			if f.instance != "" && b.next() != nil {
				obstacle = "sandbox " + uid + " last got " + b.last.String()
				return false
			}
		}
		obstacle = "no good probe"
		return f.instance != "" && f.probes >= probes
	})
	if !settled {
		f.t.Fatalf("the Fastlet did not settle within %v: %s", Patience, obstacle)
	}
}

func (f *Fastlet) call(method, path string, body any) Reply {
	ctx, cancel := context.WithTimeout(f.ctx, callLimit)
	defer cancel()
	return f.api.call(ctx, method, path, body)
}

func (f *Fastlet) probe() {
	instance := healthyInstance(f.call(http.MethodGet, StatusPath, nil))
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, b := range f.bindings {
		if instance != f.instance {
			b.bound, b.hooksSent = false, 0
			b.version++
		}
		b.nudge()
	}
	f.instance = instance
	f.probes++
}

// healthyInstance returns the instance ID of a healthy status, or nothing.
func healthyInstance(reply Reply) string {
	const sizeLimit = 32 << 10
	var status struct {
		APIVersion string `json:"apiVersion"`
		Ready      bool   `json:"ready"`
		InstanceID string `json:"instanceId"`
	}
	if reply.Status != http.StatusOK || len(reply.Body) > sizeLimit || json.Unmarshal([]byte(reply.Body), &status) != nil ||
		status.APIVersion != ActionsVersion || !status.Ready {
		return ""
	}
	return status.InstanceID
}

func (f *Fastlet) deliver(b *binding) {
	defer close(b.done)
	for {
		select {
		case <-f.ctx.Done():
			return
		case <-b.wake:
		}
		f.mu.Lock()
		for more := true; more; {
			more = !b.removed && f.instance != "" && f.sendNext(b)
		}
		removed := b.removed
		f.mu.Unlock()
		if removed {
			return
		}
	}
}

// sendNext makes one call, with f.mu released meanwhile, and says whether to go on.
func (f *Fastlet) sendNext(b *binding) bool {
	envelope, version := b.next(), b.version
	if envelope == nil {
		return false
	}
	f.mu.Unlock()
	reply := f.call(http.MethodPost, ActionsPath, envelope)
	f.mu.Lock()
	b.last = reply
	switch {
	case reply.Status != http.StatusOK:
		return false
	case version != b.version:
	case b.bound:
		b.hooksSent++
	default:
		b.bound = true
	}
	return true
}

// next is the call that is due, if any.
func (b *binding) next() Envelope {
	switch {
	case !b.bound:
		return b.sandbox.BindingEnvelope(b.policy)
	case b.policy != nil && b.hooksSent < len(b.hooks):
		return b.sandbox.HookEnvelope(b.hooks[b.hooksSent])
	default:
		return nil
	}
}

func (b *binding) nudge() {
	select {
	case b.wake <- struct{}{}:
	default:
	}
}
