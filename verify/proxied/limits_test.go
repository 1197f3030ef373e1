package proxied

import (
	"testing"

	"fastlet-egress/verify/lab"
)

func TestRelayLimits(t *testing.T) {
	t.Parallel()
	const perSubject, total = 64, 70
	p := startPod(t, lab.Settings{"MAX_RELAYS": "70"})
	greedy, modest := p.Sandbox("greedy").Activate(onlyGood), p.Sandbox("modest").Activate(onlyGood)
	hold := func(box *lab.Sandbox, count int) (last *lab.Session) {
		for range count {
			last = box.Session("good.test", lab.Web, 80)
		}
		return last
	}

	held := hold(greedy, perSubject)
	greedy.Rejected("good.test", lab.Web, 80)
	p.Egress.WaitLog(`"warn"`, "greedy", "MAX_RELAYS_PER_SUBJECT")
	hold(modest, total-perSubject)
	modest.Rejected("good.test", lab.Web, 80)
	p.Egress.WaitLog(`"warn"`, "modest", `MAX_RELAYS"`)
	for _, limit := range []string{`limit="subject"`, `limit="total"`} {
		if got := p.Metric("egress_proxy_turned_away_total", limit); got != 1 {
			t.Errorf("%s turned away %v, want 1", limit, got)
		}
	}

	held.Continues()
	held.Close()
	p.awaitRelays(total - 1)
	greedy.Served("good.test", lab.Web, 80)
}
