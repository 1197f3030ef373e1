package policy_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"fastlet-egress/internal/policy"
)

func TestLookups(t *testing.T) {
	const tenant = `{"dns":["192.0.2.54"]}`
	for _, c := range []struct{ rules, chain, want string }{
		{"allow; allow never.test", "never.test", "denied by deny.always:1"},
		{"allow", "both.test", "denied by deny.always:3"},
		{"deny; deny always.test", "always.test", "allowed by allow.always:1"},
		{"deny; allow *.a.test; deny x.a.test", "x.a.test", "allowed by egress[0]"},
		{"deny; deny x.a.test; allow *.a.test", "x.a.test", "denied by egress[0]"},
		{"deny; allow *.a.test", "z.y.x.a.test", "allowed by egress[0]"},
		{"deny; allow *.a.test", "a.test", "denied by default"},
		{"deny; allow *.a.test", "xa.test", "denied by default"},
		{"deny; allow a.test; allow 0.0.0.0/0", "x.a.test", "denied by default"},

		{"deny; allow a.test", "a.test b.test c.test", "allowed by egress[0]"},
		{"deny; allow a.test; deny b.test", "a.test b.test c.test", "denied by egress[1]"},
		{"allow; deny b.test", "a.test b.test", "denied by egress[0]"},
		{"deny; deny b.test", "always.test b.test", "allowed by allow.always:1"},
		{"deny; allow a.test; deny always.test", "a.test always.test", "allowed by egress[0]"},
		{"deny", "always.test b.test never.test", "denied by deny.always:1"},
		{"deny", "a.test always.test", "denied by default"},

		{`{"allow_out":["x.a.test"],"deny_out":["*.a.test"]}`, "x.a.test", "denied by deny_out[0], refused"},
		{`{"allow_out":["a.test"]}`, "b.test", "denied by default, refused"},
		{`{"deny_out":["a.test"]}`, "b.test", "allowed by default"},
		{`{"allow_internet_access":false}`, "a.test", "denied by no_dns, refused"},
		{`{"allow_internet_access":false}`, "always.test", "allowed by allow.always:1"},
		{`{"allow_internet_access":false,"allow_out":["a.test"]}`, "a.test", "denied by no_dns, refused"},
		{`{"allow_internet_access":false,"allow_out":["a.test","::/0"]}`, "a.test", "denied by no_dns, refused"},
		{`{"allow_internet_access":false,"allow_out":["a.test","192.0.2.53"]}`, "a.test", "allowed by allow_out[0]"},
		{`{"allow_internet_access":false,"allow_out":["a.test","10.0.0.9"]}`, "a.test", "allowed by allow_out[0]"},
		{`{"allow_internet_access":false,"allow_out":["a.test","192.0.2.53"],"deny_out":["192.0.2.0/24"]}`, "a.test", "denied by no_dns, refused"},

		{tenant, "a.test", "allowed by default, at [192.0.2.54]"},
		{tenant, "a.test never.test", "denied by deny.always:1, at [192.0.2.54]"},
		{tenant, "always.test", "allowed by allow.always:1"},
		{`{"egress_ip":["0.0.0.0/0"]}`, "a.test", "denied by no_dns"},
		{`{"dns":["192.0.2.66","192.0.2.54"]}`, "a.test", "allowed by default, at [192.0.2.54]"},
		{`{"dns":["192.0.2.66"]}`, "a.test", "allowed by default, dns[0]: 192.0.2.66 is denied by deny.always:2"},
		{`{"sandbox_config_id":"a"}`, "a.test", "denied by default"},
	} {
		var chain []policy.Name
		for name := range strings.FieldsSeq(c.chain) {
			chain = append(chain, policy.Name(name))
		}
		rules := evaluatorOf(c.rules)
		lookup, verdict := rules.Lookup(chain[0]), rules.LookupViaCNAMEs(chain[0], chain[1:])
		got := verdict.String()
		switch {
		case lookup.Fault != nil:
			got += ", " + lookup.Fault.Error()
		case len(lookup.Servers) > 0:
			got += fmt.Sprint(", at ", lookup.Servers)
		case lookup.Refuse && !verdict.Allowed:
			got += ", refused"
		}
		if got != c.want {
			t.Errorf("%s: %s: %s, want %s", c.rules, c.chain, got, c.want)
		}
	}
}

func TestFlows(t *testing.T) {
	none, always, open := policy.Lease{}, policy.Lease{Always: true}, policy.Lease{Open: true}
	https, blocked := policy.Lease{Ports: policy.PortsOf(443)}, policy.Lease{Open: true, Blocked: true}
	for _, c := range []struct {
		rules, flow string
		lease       policy.Lease
		want        string
	}{
		{"allow", "udp 192.0.2.1:53", always, "denied by dns_port"},
		{"allow", "tcp 198.18.0.7:80", always, "denied by local"},
		{"allow", "tcp 10.0.0.9:80", always, "denied by local"},
		{"allow", "udp 10.7.0.1:853", always, "denied by dot"},
		{"allow", "tcp 192.0.2.8:443", always, "denied by doh"},
		{"allow", "udp 192.0.2.8:443", none, "allowed by default"},
		{"allow", "tcp 10.7.0.1:1001", always, "denied by port_cap"},
		{"allow", "udp 192.0.2.1:1001", none, "allowed by default"},
		{"allow; allow 192.0.2.66", "tcp 192.0.2.66:80", always, "denied by deny.always:2"},
		{"deny; deny - 80; deny 10.0.0.0/8", "tcp 10.7.0.1:80", blocked, "allowed by allow.always:2"},
		{"deny; deny - 80; deny 0.0.0.0/0", "tcp 192.0.2.1:80", always, "allowed by allow_always"},
		{"allow; allow 192.0.2.1; deny - 25", "tcp 192.0.2.1:25", open, "denied by egress[1]"},
		{"allow; deny - 25", "tcp [2001:db8::1]:25", none, "denied by egress[0]"},
		{"allow; deny - 25", "udp 192.0.2.1:25", none, "allowed by default"},
		{"deny; allow 10.1.0.0/16; deny 10.0.0.0/8", "udp 10.1.0.1:80", none, "allowed by egress[0]"},
		{"deny; allow 10.1.0.0/16 80; deny 10.0.0.0/8", "udp 10.1.0.1:80", none, "denied by egress[1]"},
		{"deny; deny 10.0.0.0/8; allow 10.1.0.0/16", "tcp 10.1.0.1:80", none, "denied by egress[0]"},
		{"deny; allow 0.0.0.0/0; deny 10.0.0.0/8", "tcp 10.1.0.1:80", open, "denied by egress[1]"},
		{"deny; allow 0.0.0.0/0", "tcp [2001:db8::1]:80", none, "denied by default"},
		{"deny", "udp 192.0.2.1:80", open, "allowed by lease"},
		{"deny", "tcp 192.0.2.1:443", https, "allowed by lease"},
		{"deny", "udp 192.0.2.1:443", https, "denied by default"},
		{"deny", "tcp 192.0.2.1:80", https, "denied by default"},
		{`{"allow_out":["10.1.0.1"],"deny_out":["10.0.0.0/8"]}`, "tcp 10.1.0.1:80", none, "denied by deny_out[0]"},
		{`{"allow_out":["192.0.2.1:443"]}`, "udp 192.0.2.1:80", none, "allowed by allow_out[0]"},
		{`{"allow_out":["192.0.2.1"]}`, "udp 192.0.2.1:80", blocked, "denied by rule"},
		{`{"egress_ip":["10.1.0.0/16"]}`, "tcp 10.1.0.1:80", none, "allowed by egress_ip[0]"},
		{`{"dns":["192.0.2.54"]}`, "tcp 192.0.2.54:80", none, "denied by default"},
	} {
		rules := evaluatorOf(c.rules)
		rules.Pod.BlockDoH, rules.Pod.DoHServers = true, listOf("doh", "192.0.2.8")
		rules.Overlay.PortCap = policy.Ports{{Low: 1, High: 1000}}
		if got := rules.Flow(flowOf(c.flow), c.lease); got.String() != c.want {
			t.Errorf("%s: %s with %+v: %s, want %s", c.rules, c.flow, c.lease, got, c.want)
		}
	}
}

func TestDoHBlockingWithNoListClosesAllHTTPS(t *testing.T) {
	rules := evaluatorOf("allow")
	for _, rules.Pod.BlockDoH = range []bool{false, true} {
		if got := rules.Flow(flowOf("tcp 192.0.2.1:443"), policy.Lease{}); got.Allowed == rules.Pod.BlockDoH {
			t.Errorf("blocking %t: %s", rules.Pod.BlockDoH, got)
		}
	}
}

func TestANameOpensNoInternalAddress(t *testing.T) {
	rules := evaluatorOf("deny; allow a.test")
	for want, addresses := range map[bool]string{
		false: `0.1.2.3 10.0.0.1 100.64.0.0 100.127.255.255 127.0.0.1 169.254.169.254 172.16.0.0 172.31.255.255 192.168.0.1 224.0.0.1
			255.255.255.255 198.18.0.7 :: ::1 fc00::1 fdff::1 fe80::1 ff02::1 ::ffff:10.0.0.1 64:ff9b::a9fe:a9fe 64:ff9b:1::7f00:1`,
		true: "10.8.0.1 11.0.0.0 100.63.255.255 100.128.0.0 172.32.0.0 192.0.2.1 198.19.0.1 223.255.255.255 2001:db8::1 64:ff9b::c000:201",
	} {
		for address := range strings.FieldsSeq(addresses) {
			own, always := rules.LeaseFor(rules.Name("a.test"), addr(address)), rules.LeaseFor(rules.Name("always.test"), addr(address))
			if own.Open != want || always.Always != want {
				t.Errorf("%s earns %+v and %+v", address, own, always)
			}
		}
	}
}

func TestTenantServers(t *testing.T) {
	for server, want := range map[string]string{
		"192.0.2.54": "<nil>", "10.7.0.1": "<nil>", "10.8.0.1": "<nil>",
		"192.0.2.66": "deny.always:2", "::ffff:192.0.2.66": "deny.always:2", "64:ff9b::c000:242": "deny.always:2",
		"127.0.0.1": "the pod itself", "::": "the pod itself", "10.0.0.9": "the pod itself", "198.18.0.7": "the pod itself",
		"10.1.0.1": "internal", "169.254.169.254": "internal",
	} {
		if err := evaluatorOf(`{"dns":["` + server + `"]}`).CheckServers(); !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("%s: %v, want %s", server, err, want)
		}
	}
}

func TestOnlyExactDenyOutNamesAreLookedUp(t *testing.T) {
	got := evaluatorOf(`{"allow_out":["ok.test"],"deny_out":["b.test","*.c.test","never.test","always.test","A.test:80"]}`).BlockedNames()
	if want := []policy.Name{"a.test", "b.test"}; !slices.Equal(got, want) {
		t.Errorf("%q, want %q", got, want)
	}
	if got := evaluatorOf("allow; deny a.test").BlockedNames(); len(got) > 0 {
		t.Errorf("another dialect has %q looked up", got)
	}
}

func TestProxied(t *testing.T) {
	for _, c := range []struct {
		rules                     string
		mode, overlayNames, wants bool
	}{
		{"deny; allow a.test", false, true, false},
		{"deny; allow a.test", true, false, true},
		{"deny; allow 192.0.2.1", true, false, false},
		{"deny; allow 192.0.2.1", true, true, true},
		{`{"deny_out":["a.test"]}`, false, false, true},
		{`{"deny_out":["192.0.2.1"]}`, false, true, false},
	} {
		rules := evaluatorOf(c.rules)
		if rules.Pod.Proxy = c.mode; !c.overlayNames {
			rules.Overlay = &policy.Overlay{Deny: listOf("deny.always", "192.0.2.66")}
		}
		if rules.Proxied() != c.wants {
			t.Errorf("%+v: got the opposite", c)
		}
	}
}
