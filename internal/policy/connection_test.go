package policy_test

import (
	"net/netip"
	"strings"
	"testing"

	"fastlet-egress/internal/policy"
)

// connectionRules reads "allow; deny a.test; allow b.test 443" or an allow_out document.
func connectionRules(t *testing.T, text string) policy.Evaluator {
	t.Helper()
	if !strings.HasPrefix(text, "{") {
		parts := strings.Split(text, "; ")
		var rules []string
		for _, part := range parts[1:] {
			words := strings.Fields(part)
			rule := `{"action":"` + words[0] + `","target":"` + words[1] + `"`
			if len(words) > 2 {
				rule += `,"ports":[` + words[2] + `]`
			}
			rules = append(rules, rule+"}")
		}
		text = `{"defaultAction":"` + parts[0] + `","egress":[` + strings.Join(rules, ",") + `]}`
	}
	list := func(file string, targets ...string) policy.List {
		var builder policy.ListBuilder
		for i, text := range targets {
			target, err := policy.ParseTarget(text)
			if err != nil {
				t.Fatal(err)
			}
			builder.Add(target, file, i+1)
		}
		return builder.List()
	}
	return policy.Evaluator{
		Pod: &policy.Pod{SlotNets: []netip.Prefix{netip.MustParsePrefix("10.99.0.0/24")}, Addrs: []netip.Addr{netip.MustParseAddr("10.0.0.9")}},
		Overlay: &policy.Overlay{
			Deny:     list("deny.always", "never.test", "192.0.2.66"),
			Allow:    list("allow.always", "always.test", "10.7.0.1"),
			Leasable: list("leasable.cidrs", "10.8.0.0/16"),
		},
		Policy: policy.MustParse(text),
	}
}

func TestConnection(t *testing.T) {
	none, open, blocked := policy.Lease{}, policy.Lease{Open: true}, policy.Lease{Blocked: true}
	const denyOut = `{"deny_out":["bad.test"]}`
	for _, c := range []struct {
		rules, to string
		name      policy.Name
		lease     policy.Lease
		want      string
	}{
		{"deny; allow a.test", "192.0.2.1:443", "a.test", none, "allowed by egress[0], by name"},
		{"deny", "192.0.2.1:443", "always.test", none, "allowed by allow.always:1, by name"},
		{"allow; deny a.test", "192.0.2.1:22", "a.test", open, "denied by egress[0]"},
		{"allow", "10.7.0.1:443", "never.test", none, "denied by deny.always:1"},
		{"allow; deny a.test", "192.0.2.1:443", "b.test", none, "allowed by default"},
		{"deny; allow a.test", "192.0.2.1:22", "b.test", open, "denied by default"},
		{"deny", "192.0.2.1:22", "b.test", policy.Lease{Always: true}, "denied by default"},
		{"deny; allow 192.0.2.1", "192.0.2.1:443", "b.test", none, "allowed by egress[0]"},
		{"deny; allow a.test 443", "192.0.2.1:443", "a.test", none, "allowed by egress[0], by name"},
		{"deny; allow a.test 443", "192.0.2.1:8443", "a.test", open, "denied by default"},
		{"allow; allow a.test 443", "192.0.2.1:8443", "a.test", none, "allowed by default"},
		{"deny; allow a.test; allow 192.0.2.0/24", "192.0.2.1:443", "a.test", none, "allowed by egress[1]"},
		{"deny; allow a.test; allow 192.0.2.0/24 80", "192.0.2.1:443", "a.test", none, "allowed by egress[0], by name"},
		{"deny; allow a.test", "10.7.0.1:443", "a.test", none, "allowed by allow.always:2"},
		{"allow; allow a.test", "192.0.2.1:443", "a.test", open, "allowed by egress[0], by name"},
		{"deny; deny a.test; allow 192.0.2.0/24", "192.0.2.1:443", "a.test", none, "denied by egress[0]"},
		{"deny; allow a.test", "192.0.2.1:22", "", open, "allowed by lease"},
		{"deny; allow a.test", "192.0.2.1:80", "", open, "denied by default"},
		{"deny; allow a.test", "192.0.2.1:443", "", policy.Lease{Always: true}, "denied by default"},
		{"deny; allow a.test", "192.0.2.66:443", "a.test", none, "denied by deny.always:2"},
		{"deny; allow a.test", "192.0.2.1:853", "a.test", none, "denied by dot"},
		{"deny; allow a.test; deny 192.0.2.1", "192.0.2.1:443", "a.test", open, "denied by egress[1]"},
		{"deny; deny 192.0.2.1", "192.0.2.1:443", "always.test", policy.Lease{Always: true}, "allowed by allow.always:1, by name"},
		{denyOut, "192.0.2.1:443", "", blocked, "denied by rule"},
		{denyOut, "192.0.2.1:22", "", blocked, "denied by rule"},
		{denyOut, "192.0.2.1:443", "good.test", blocked, "allowed by default"},
		{denyOut, "10.1.0.1:443", "good.test", none, "denied by internal"},
		{denyOut, "10.1.0.1:22", "", none, "denied by internal"},
		{denyOut, "10.8.0.1:22", "", open, "denied by internal"},
		{denyOut, "10.7.0.1:22", "", none, "allowed by allow.always:2"},
		{`{"allow_out":["a.test","10.1.0.0/16"]}`, "10.1.0.1:22", "", none, "allowed by allow_out[1]"},
		{`{"allow_out":["a.test"],"allow_internet_access":false}`, "192.0.2.1:443", "a.test", none, "allowed by allow_out[0], by name"},
		{`{"deny_out":["192.0.2.9"]}`, "10.1.0.1:22", "", none, "allowed by default"},
		{"allow; deny bad.test", "10.1.0.1:22", "", none, "allowed by default"},
	} {
		route := connectionRules(t, c.rules).Connection(netip.MustParseAddrPort(c.to), c.name, c.lease)
		got := route.String()
		if route.ByName {
			got += ", by name"
		}
		if got != c.want {
			t.Errorf("%s: %q to %s with %+v: %s, want %s", c.rules, c.name, c.to, c.lease, got, c.want)
		}
	}
}

func TestRouteByPreamble(t *testing.T) {
	none, open := policy.Lease{}, policy.Lease{Open: true}
	relay := func(kind policy.Preamble, port uint16) policy.Relay {
		return policy.Relay{Destination: netip.AddrPortFrom(netip.MustParseAddr("192.0.2.1"), port), Preamble: kind}
	}
	connect := func(port uint16, host string, targetPort uint16) policy.Relay {
		r := relay(policy.ProxyRequest, port)
		r.TargetPort = targetPort
		if addr, err := netip.ParseAddr(host); err == nil {
			r.TargetAddr = addr
		} else {
			r.Name = policy.Name(host)
		}
		return r
	}
	const denyOut = `{"deny_out":["bad.test"]}`
	for _, c := range []struct {
		rules string
		relay policy.Relay
		lease policy.Lease
		want  string
	}{
		{"deny; allow a.test", relay(policy.Greeting, 443), open, "allowed by lease"},
		{"deny; allow a.test", relay(policy.Greeting, 443), none, "denied by default"},
		{"deny; allow a.test 80", relay(policy.Greeting, 443), policy.Lease{Ports: policy.PortsOf(80)}, "denied by default"},
		{denyOut, relay(policy.Greeting, 80), policy.Lease{Blocked: true}, "denied by rule"},

		{"deny; allow a.test", connect(80, "a.test", 443), open, "allowed by lease"},
		{"deny; allow a.test", connect(80, "a.test", 443), none, "denied by default"},
		{"deny; allow a.test", connect(3128, "b.test", 443), open, "denied by default"},
		{"deny; allow a.test", connect(3128, "b.test", 443), policy.Lease{Always: true}, "denied by default"},
		{"deny; allow a.test 443", connect(3128, "a.test", 443), open, "allowed by lease"},
		{"deny; allow a.test 443", connect(3128, "a.test", 22), open, "denied by default"},
		{"deny; allow 192.0.2.1", connect(3128, "b.test", 443), none, "allowed by egress[0]"},
		{"deny; allow 192.0.2.1; deny b.test", connect(3128, "b.test", 443), none, "denied by egress[1]"},
		{"allow", connect(3128, "never.test", 443), none, "denied by deny.always:1"},
		{"allow; allow a.test", connect(3128, "a.test", 443), none, "allowed by default"},
		{denyOut, connect(80, "good.test", 80), policy.Lease{Blocked: true}, "allowed by default"},

		{"deny; allow a.test", connect(3128, "192.0.2.9", 443), open, "denied by default"},
		{"deny; allow a.test; allow 192.0.2.9", connect(3128, "192.0.2.9", 443), open, "allowed by lease"},
		{"allow", connect(3128, "192.0.2.66", 443), none, "denied by deny.always:2"},
		{"deny; allow a.test", connect(8080, "192.0.2.1", 8080), open, "allowed by lease"},
		{"deny; allow a.test", connect(80, "192.0.2.1", 80), open, "denied by default"},
		{"deny; allow a.test", connect(80, "", 80), open, "denied by default"},
	} {
		route := connectionRules(t, c.rules).Route(c.relay, c.lease)
		if route.String() != c.want || route.ByName {
			t.Errorf("%s: %+v with %+v: %s, by name %t; want %s", c.rules, c.relay, c.lease, route, route.ByName, c.want)
		}
	}
}

func TestFullName(t *testing.T) {
	rules := connectionRules(t, "deny; deny bad.test; allow *.local")
	rules.Pod.SearchDomains = []policy.Name{"team.svc.local", "svc.local"}
	for _, c := range []struct{ name, addr, leased, want policy.Name }{
		{"store", "10.8.0.1", "store.team.svc.local", "store.team.svc.local"},
		{"store.team", "10.8.0.1", "store.team.svc.local", "store.team.svc.local"},
		{"store", "10.8.0.1", "store.svc.local store.team.svc.local", "store.team.svc.local"},
		{"store", "10.8.0.1", "store store.svc.local", "store"},
		{"store", "10.8.0.1", "store.other.svc.local", "store"},
		{"store", "10.8.0.1", "shop.svc.local", "store"},
		{"store", "10.9.0.1", "store.svc.local", "store"},
		{"bad.test", "10.8.0.1", "bad.test.svc.local", "bad.test"},
	} {
		var leased []policy.Name
		for name := range strings.FieldsSeq(string(c.leased)) {
			leased = append(leased, policy.Name(name))
		}
		if got := rules.FullName(c.name, netip.MustParseAddr(string(c.addr)), leased); got != c.want {
			t.Errorf("%s at %s, leased through %s: %s, want %s", c.name, c.addr, c.leased, got, c.want)
		}
	}
}

func TestConnectionAnswer(t *testing.T) {
	for _, c := range []struct {
		rules     string
		name, via policy.Name
		answer    string
		want      string
	}{
		{"deny; allow a.test", "a.test", "cdn.test", "192.0.2.1:443", "allowed by egress[0]"},
		{"deny; allow a.test 443", "a.test", "cdn.test", "192.0.2.1:443", "allowed by egress[0]"},
		{"deny; allow a.test; deny cdn.test", "a.test", "cdn.test", "192.0.2.1:443", "denied by egress[1]"},
		{"deny; deny cdn.test", "always.test", "cdn.test", "192.0.2.1:443", "allowed by allow.always:1"},
		{"deny", "always.test", "never.test", "192.0.2.1:443", "denied by deny.always:1"},
		{"deny", "always.test", "cdn.test", "192.0.2.66:443", "denied by deny.always:2"},
		{"deny", "always.test", "cdn.test", "[::ffff:192.0.2.66]:443", "denied by deny.always:2"},
		{"deny; allow a.test; deny 192.0.2.0/24", "a.test", "cdn.test", "192.0.2.1:443", "denied by egress[1]"},
		{"deny; deny 192.0.2.0/24", "always.test", "cdn.test", "192.0.2.1:443", "allowed by allow.always:1"},
		{"allow; allow a.test", "a.test", "cdn.test", "10.1.0.1:443", "denied by internal"},
		{"allow", "always.test", "cdn.test", "10.1.0.1:443", "denied by internal"},
		{"allow; allow a.test", "a.test", "cdn.test", "[64:ff9b::a01:1]:443", "denied by internal"},
		{"deny; allow a.test; allow 10.1.0.0/16", "a.test", "cdn.test", "10.1.0.1:443", "allowed by egress[0]"},
		{"deny; allow a.test", "a.test", "cdn.test", "10.7.0.1:443", "allowed by egress[0]"},
		{"deny; allow a.test", "a.test", "cdn.test", "10.8.0.1:443", "allowed by egress[0]"},
		{"allow; allow a.test; allow 0.0.0.0/0", "a.test", "cdn.test", "10.99.0.7:443", "denied by local"},
		{"allow; allow a.test; allow ::/0", "a.test", "cdn.test", "[::ffff:127.0.0.1]:443", "denied by local"},
	} {
		got := connectionRules(t, c.rules).Answer(c.name, []policy.Name{c.via}, netip.MustParseAddrPort(c.answer))
		if got.String() != c.want {
			t.Errorf("%s: %s via %s at %s: %s, want %s", c.rules, c.name, c.via, c.answer, got, c.want)
		}
	}
}

func TestConnectionRelay(t *testing.T) {
	to, elsewhere := netip.MustParseAddrPort("192.0.2.1:443"), netip.MustParseAddr("192.0.2.2")
	via := []policy.Name{"cdn.test"}
	steered := policy.Relay{Destination: to, Name: "a.test", Via: via, Peer: elsewhere, ByName: true}
	chosen := policy.Relay{Destination: to, Name: "a.test", Via: via, Peer: to.Addr(), ByAddress: true}
	confirmed := chosen
	confirmed.ByName = true
	for _, c := range []struct {
		rules string
		relay policy.Relay
		lease policy.Lease
		want  string
	}{
		{"deny; allow a.test", steered, policy.Lease{}, "allowed by egress[0]"},
		{"deny", steered, policy.Lease{Open: true}, "denied by default"},
		{"allow", steered, policy.Lease{}, "allowed by default"},
		{"deny; allow 192.0.2.1", steered, policy.Lease{}, "denied by default"},
		{"deny; allow a.test; deny 192.0.2.2", steered, policy.Lease{}, "denied by egress[1]"},
		{"deny; allow a.test; deny cdn.test", steered, policy.Lease{}, "denied by egress[1]"},
		{"deny; allow a.test; allow 192.0.2.1", steered, policy.Lease{}, "allowed by egress[0]"},
		{"allow", chosen, policy.Lease{}, "allowed by default"},
		{"deny; allow a.test", chosen, policy.Lease{}, "denied by default"},
		{"deny; allow a.test", chosen, policy.Lease{Open: true, Blocked: true}, "allowed by egress[0]"},
		{"allow; allow a.test; deny cdn.test", chosen, policy.Lease{}, "denied by egress[1]"},
		{"deny; allow a.test", confirmed, policy.Lease{}, "allowed by egress[0]"},
	} {
		if got := connectionRules(t, c.rules).Relay(c.relay, c.lease); got.String() != c.want {
			t.Errorf("%s: %+v with %+v: %s, want %s", c.rules, c.relay, c.lease, got, c.want)
		}
	}
}
