package policy_test

import (
	"fmt"
	"strings"
	"testing"

	"fastlet-egress/internal/policy"
)

func TestAWideRulesPortsAreStoredOnce(t *testing.T) {
	hosts := series(1200, "; ", func(i int) string { return fmt.Sprintf("allow 11.0.%d.%d %d", i/128, i%128*2, 1000+i) })
	plan := policy.MustParse(document("deny; allow 11.0.0.0/8 1 3 5 7 9; " + hosts + "; deny 11.0.0.0/8")).Addresses()
	if len(plan.Holes) != 1201 || plan.Holes[0].Addrs.String() != "11.0.0.0-11.255.255.255" || plan.Holes[0].Ports.String() != "1, 3, 5, 7, 9" {
		t.Errorf("%d holes, the first %v", len(plan.Holes), plan.Holes[0])
	}
}

func TestAPortRangeIsOneHole(t *testing.T) {
	plan := policy.MustParse(`{"egress":[{"action":"allow","target":"10.1.0.0/16","ports":["1024-65535"]},{"target":"10.0.0.0/8"}]}`).Addresses()
	if got := fmt.Sprint(plan.Holes); got != "[{10.1.0.0-10.1.255.255 1024-65535}]" {
		t.Errorf("got %s", got)
	}
}

func TestTheLimitsOnHoles(t *testing.T) {
	oddPorts := series(256, " ", func(i int) string { return fmt.Sprint(2*i + 1) })
	separateHosts := func(n int) string {
		return series(n, "; ", func(i int) string { return fmt.Sprintf("allow 10.0.0.%d %s", 2*i, oddPorts) })
	}
	manySegments := "allow 10.0.0.0/8 " + oddPorts + "; " + series(1024, "; ", func(i int) string { return fmt.Sprintf("allow 10.%d.%d.1 1", i/256, i%256) })
	for rules, fits := range map[string]bool{separateHosts(64): true, separateHosts(65): false, manySegments: false} {
		_, err := policy.Parse([]byte(document("deny; " + rules + "; deny 10.0.0.0/8")))
		if fits != (err == nil) || !fits && !strings.Contains(err.Error(), "more than 16384 port ranges") {
			t.Errorf("%.40s: %v", rules, err)
		}
	}
}
