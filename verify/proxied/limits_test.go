package proxied

import (
	"fmt"
	"strings"
	"testing"

	"fastlet-egress/verify/lab"
)

// holdRelays opens relays until one is refused, or there are most.
func (p pod) holdRelays(box *lab.Sandbox, most int) (held []*lab.Session) {
	for range most {
		session, err := box.Visit("good.test", lab.Web, 80)
		if lab.IsReset(err) {
			break
		}
		must(p.t, err)
		held = append(held, session)
	}
	return held
}

func (p pod) wantTurnedAway(box *lab.Sandbox, limit, cause string) {
	p.t.Helper()
	if got := p.Metric("egress_proxy_turned_away_total", `limit="`+limit+`"`); got == 0 {
		p.t.Errorf("the limit %q has turned nothing away", limit)
	}
	events := p.API.Call("GET", "/_egress/v1/events?subject="+box.UID, nil).OK().Body
	if !strings.Contains(events, `"rule":"limit"`) || !strings.Contains(events, cause) {
		p.t.Errorf("no event of %s mentions %s: %.500s", box.UID, cause, events)
	}
}

func TestABrowsersConnectionsAreServed(t *testing.T) {
	t.Parallel()
	p := startPod(t)
	if held := p.holdRelays(p.Sandbox("a").Activate(onlyGood), 300); len(held) != 300 {
		t.Errorf("%d connections were served, want 300", len(held))
	}
}

func TestRelayLimits(t *testing.T) {
	t.Parallel()
	p := startPod(t, lab.Settings{"MAX_RELAYS": "160", "MAX_RELAYS_PER_SUBJECT": "70"})
	// The first may borrow up to its cap. The second gets what is guaranteed, and the
	// third what is left above the reserve. The reserve serves those who come later.
	var boxes []*lab.Sandbox
	var first *lab.Session
	for n, want := range []int{70, 64, 6, 1, 1} {
		boxes = append(boxes, p.Sandbox(fmt.Sprint("s", n)).Activate(onlyGood))
		held := p.holdRelays(boxes[n], 100)
		if len(held) != want {
			t.Fatalf("sandbox %d got %d relays, want %d", n, len(held), want)
		}
		if n == 0 {
			first = held[0]
		}
	}
	p.Egress.WaitLog(`"warn"`, "s0", "MAX_RELAYS_PER_SUBJECT")
	p.Egress.WaitLog(`"warn"`, "s1", `MAX_RELAYS"`)
	p.wantTurnedAway(boxes[0], "subject", "MAX_RELAYS_PER_SUBJECT")
	p.wantTurnedAway(boxes[2], "total", "no more relays")
	first.Continues()
}

func TestOneSandboxCannotUseUpTheSourcePorts(t *testing.T) {
	t.Parallel()
	const ports = 100
	p := newPod(t)
	p.Pod.Sysctl("net/ipv4/ip_local_port_range", fmt.Sprint(40000, 40000+ports-1))
	p.Egress.Start()
	p.World.Serve(echoPort, lab.Echo)
	noisy, quiet := p.Sandbox("noisy").Activate(onlyGood), p.Sandbox("quiet").Activate(onlyGood)
	served := func(box *lab.Sandbox) bool {
		passed, err := echoed(t, box, []byte(request("good.test")))
		must(t, err)
		return passed
	}
	var count int
	for range ports + 20 {
		if served(noisy) {
			count++
		}
	}
	if count != ports/2 || !served(quiet) {
		t.Errorf("the noisy sandbox was served %d times, want %d, and then the quiet one", count, ports/2)
	}
	p.wantTurnedAway(noisy, "source_ports", "TIME_WAIT")
}
