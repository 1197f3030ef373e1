//go:build memory

package memory

import (
	"context"
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"strings"
	"testing"

	"fastlet-egress/verify/lab"
)

func oddPorts(count int) (ports []int) {
	for n := range count - 1 {
		ports = append(ports, 2*n+1001)
	}
	return append(ports, 443)
}

// manyPortRules is a policy of almost 64 KiB. Its first rule reopens five ports
// in a denied range, which each of the other rules then cuts in two.
func manyPortRules(variant int) string {
	rules := []lab.Rule{lab.Allow("10.0.0.0/8", 1, 3, 5, 7, 443)}
	for n := range 1200 {
		rules = append(rules, lab.Allow(fmt.Sprintf("10.%d.%d.1", n>>7, n&127), 11+variant%80))
	}
	return lab.DefaultDeny(append(rules, lab.Deny("10.0.0.0/8"))...)
}

// manyTargets is a policy of almost 64 KiB, in the dialect that takes the fewest bytes a rule.
func manyTargets(variant int) string {
	var targets []string
	for n := range 2400 {
		targets = append(targets, fmt.Sprintf("%x.v%d", n, variant), fmt.Sprintf("10.%d.%d.1", n>>7, n&127))
	}
	text, _ := json.Marshal(map[string][]string{"allow_out": targets}) // strings always encode
	return string(text)
}

// deviceless is a sandbox that the daemon is told about, but that has no slot.
func (p *pod) deviceless(n int) *lab.Sandbox {
	box := p.quiet.Reset(fmt.Sprint("deviceless", n))
	box.IP, box.Veth = fmt.Sprintf("172.30.%d.%d", 1+n/250, 2+n%250), fmt.Sprint("none", n)
	return box
}

func TestPoliciesWithManyPortRules(t *testing.T) {
	skipIfShort(t)
	t.Parallel()
	const sandboxes = 8
	p := startPod(t)
	var bound []*lab.Sandbox
	for n := range sandboxes {
		if box := p.Sandbox(fmt.Sprint("box", n)); p.tryActivate(box, manyPortRules(0)) {
			bound = append(bound, box)
		}
	}
	if len(bound) == 0 {
		t.Fatal("not even one such policy fits")
	}
	t.Logf("%d of %d policies fit", len(bound), sandboxes)
	for _, box := range bound {
		p.accepted(box.PutPolicy(manyPortRules(1)))
	}
	// A reload, a repair and a start each write every subject's rules again.
	p.ConfigMap.Apply(lab.Rules{lab.DenyAlways: lab.Other})
	p.repair()
	p.checkSurvives()
	bound[0].Passes("10.200.0.1", 443)
	bound[0].Dropped("10.200.0.1", 80)
}

// repair damages the table, and waits until the daemon has rebuilt it.
func (p *pod) repair() {
	p.t.Helper()
	before := p.Metric("egress_nftables_rebuilds_total")
	p.Nft("flush", "chain", "inet", lab.Table, "dispatch")
	p.Eventually("the table is rebuilt", func() bool {
		return p.Metric("egress_nftables_rebuilds_total") > before && p.Metric("egress_enforcing") == 1
	})
}

func TestAPodFullOfLargePolicies(t *testing.T) {
	skipIfShort(t)
	t.Parallel()
	const subjects = 400
	p := startPod(t)
	bound := 0
	for bound < subjects && p.tryActivate(p.deviceless(bound), manyTargets(bound)) {
		bound++
	}
	if bound == 0 {
		t.Fatal("not even one such policy fits")
	}
	t.Logf("%d of %d policies fit", bound, subjects)
	inParallel(16, func(int) bool { return p.API.Get("/_egress/v1/subjects").Status == http.StatusOK })
	p.checkSurvives()
}

func TestStoredTenantConfigs(t *testing.T) {
	skipIfShort(t)
	t.Parallel()
	const configs = 250 // of 64 KiB, which is just under the limit of 16 MiB
	p := startPod(t)
	stored := 0
	for ; stored < configs; stored++ {
		document := `{"config":{"network_policy":` + manyTargets(stored) + `}}`
		if !p.accepted(p.API.Call(http.MethodPut, fmt.Sprint("/sandbox-configs/c", stored), document)) {
			break
		}
	}
	t.Logf("%d of %d configs fit", stored, configs)
	if inParallel(16, func(int) bool { return p.API.Get("/sandbox-configs").Status == http.StatusOK }) == 0 {
		t.Error("nobody got the list")
	}
	p.checkSurvives()
	p.API.Get(fmt.Sprint("/sandbox-configs/c", stored-1)).OK()
}

// sendMostOfABody starts a request with a body of the greatest size, and never finishes it.
func sendMostOfABody(ctx context.Context, from *lab.Host, path string) (net.Conn, error) {
	const size = 1 << 20
	conn, err := from.DialWith(ctx, smallBuffers, "tcp", "127.0.0.1:18080")
	if err != nil {
		return nil, err
	}
	head := fmt.Sprintf("PUT %s HTTP/1.1\r\nHost: egress\r\nContent-Length: %d\r\n\r\n", path, size)
	if err := sendUntilStalled(conn, []byte(head), almostAMebibyte); err != nil {
		conn.Close()
		return nil, err
	}
	return conn, nil
}

var almostAMebibyte = []byte(`{"policy":"` + strings.Repeat("x", 1<<20-100))

func TestUnfinishedAPIRequests(t *testing.T) {
	t.Parallel()
	p := startPod(t)
	release := p.hold(400, func(int) (net.Conn, error) { return sendMostOfABody(t.Context(), p.Pod, p.quiet.PolicyPath()) })
	p.awaitSteadyUsage()
	p.checkServing()
	release()
	p.checkSurvives()
}

func TestConcurrentLargePolicies(t *testing.T) {
	skipIfShort(t)
	t.Parallel()
	p := startPod(t)
	box := p.activate(p.Sandbox("busy"), lab.DefaultDeny())
	if inParallel(48, func(n int) bool { return box.PutPolicy(manyPortRules(n)).Status == http.StatusOK }) == 0 {
		t.Error("no policy was accepted")
	}
	p.checkSurvives()
}
