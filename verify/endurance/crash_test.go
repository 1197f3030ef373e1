package endurance

import (
	"context"
	"fmt"
	"net/http"
	"net/netip"
	"strings"
	"sync"
	"testing"
	"time"

	"fastlet-egress/verify/lab"
)

// TestKillDuringChanges kills the daemon while swaps, a reload and the changes of
// a slot's tenant are under way, and every third time again while it starts.
func TestKillDuringChanges(t *testing.T) {
	l, random := lab.New(t), seeded(t)
	l.Egress.Start()
	box := l.Sandbox("box").Activate(wideOpen)
	flood := newFlood(t, l, box, append([]target{toWeb}, denied...)...)
	flood.checkReachable()
	c := &changer{t: t, lab: l, box: box, random: random, policies: rulePolicies, overlays: overlays, dropEstablished: true}
	c.reload()
	c.swap()
	slot := &tenancy{t: t, lab: l, box: l.Sandbox("first")}
	slot.replay()
	verify := flood.start(toWeb)
	within := func(most time.Duration) time.Duration { return time.Duration(random.Int64N(int64(most))) }

	for round := range counted(40, 480) {
		var callers sync.WaitGroup
		callers.Go(func() {
			for n, alive := round, true; alive; n++ {
				alive = putPolicy(l, box, rulePolicies[n%len(rulePolicies)], n%8 == 0).Err == nil
			}
		})
		callers.Go(func() {
			for alive := true; alive; {
				alive = slot.step()
			}
		})
		l.ConfigMap.Publish(overlays[round%len(overlays)])
		time.Sleep(within(40 * time.Millisecond))
		l.Egress.Kill()
		callers.Wait()
		if round%3 == 0 {
			l.Egress.Launch()
			time.Sleep(within(40 * time.Millisecond))
			l.Egress.Kill()
		}
		slot.probeClosed()
		l.Egress.Start()
		slot.probeClosed()
		slot.checkAdopted()
		box.Activate(wideOpen) // a replay, which must not bring that policy back
		slot.replay()
	}
	verify()
	slot.checkNothingArrived()
}

// tenancy takes a slot through tenants and policies. Each policy allows one
// address of its own, so packets tell which of them the kernel enforces.
type tenancy struct {
	t   *testing.T
	lab *lab.Lab
	box *lab.Sandbox

	steps  int
	input  int  // the number of the tenant's first policy
	acked  int  // of the last one that was acknowledged; all before it are closed
	tried  int  // of the last one that was sent
	active bool // no call that may have closed the tenant is unanswered
}

func addressOf(policy int) string {
	return netip.AddrFrom4([4]byte{198, 18, byte(policy >> 8), byte(policy)}).String()
}

func policyNumber(n int) string { return lab.DefaultDeny(lab.Allow(addressOf(n))) }

// step makes one change, and reports whether the daemon lived to answer.
func (s *tenancy) step() bool {
	ok := func(reply lab.Reply) bool {
		if reply.Err == nil && reply.Status != http.StatusOK {
			s.t.Errorf("step %d: %v", s.steps, reply)
		}
		return reply.Status == http.StatusOK
	}
	s.steps++
	s.tried++
	if s.steps%4 != 0 {
		if !ok(s.box.PutPolicy(policyNumber(s.tried))) {
			return false
		}
		s.acked = s.tried
		return true
	}

	// In turn a removal and a new tenant, a takeover, and a rebind.
	last, kind := s.box, s.steps/4%3
	s.box, s.input, s.active = last.Reset(fmt.Sprint("tenant-", s.steps)), s.tried, false
	switch kind {
	case 0:
		if !ok(last.RemoveBinding()) {
			return false
		}
		s.acked = s.tried
	case 2:
		s.box.UID = last.UID
	}
	if !ok(s.box.SetBinding(policyNumber(s.input))) {
		return false
	}
	s.acked = s.tried
	s.active = ok(s.box.Hook(lab.DataPlaneReady))
	return s.active
}

// probeClosed sends to the last few addresses that an acknowledged change has closed.
func (s *tenancy) probeClosed() {
	s.t.Helper()
	for policy := max(0, s.acked-4); policy < s.acked; policy++ {
		conn, err := s.box.DialContext(context.Background(), "udp", lab.HostPort(addressOf(policy), lab.UDPPort))
		must(s.t, err)
		_, err = conn.Write([]byte(closedProbe))
		conn.Close()
		must(s.t, err)
	}
}

const closedProbe = "closed"

// checkAdopted comes before any replay: the policy that the API shows is the last
// acknowledged one or the one in flight, and the kernel enforces that one.
func (s *tenancy) checkAdopted() {
	s.t.Helper()
	if !s.active {
		return
	}
	shown := s.lab.API.Get(s.box.PolicyPath()).OK().Body
	if strings.Contains(shown, `"`+addressOf(s.tried)+`"`) {
		s.acked = s.tried
	} else if !strings.Contains(shown, `"`+addressOf(s.acked)+`"`) {
		s.t.Fatalf("%s was acknowledged before the kill, but the policy is now %s", addressOf(s.acked), shown)
	}
	s.box.PassesUDP(addressOf(s.acked), lab.UDPPort)
	s.probeClosed()
}

func (s *tenancy) replay() {
	s.t.Helper()
	s.box.Activate(policyNumber(s.input))
	s.acked, s.active = max(s.acked, s.input), true
	s.box.PassesUDP(addressOf(s.acked), lab.UDPPort)
	s.probeClosed()
}

func (s *tenancy) checkNothingArrived() {
	s.t.Helper()
	for policy := range s.acked {
		for _, arrival := range s.lab.World.Datagrams(addressOf(policy)) {
			if arrival.Data == closedProbe {
				s.t.Errorf("%v was reached after the change that closed it had been acknowledged", arrival.To)
			}
		}
	}
	s.t.Logf("the slot went through %d changes", s.steps)
}
