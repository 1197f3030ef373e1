package proxied

import (
	"fmt"
	"net"
	"sync/atomic"
	"testing"

	"github.com/miekg/dns"

	"fastlet-egress/verify/lab"
)

func TestVerdictTable(t *testing.T) {
	t.Parallel()
	p := startPod(t)
	p.World.Zone.Add("narrow.test", lab.Web2)
	p.World.Zone.Alias("front.test", "evil.test")
	p.World.Zone.Alias("www.test", "edge.test")
	p.World.Zone.Add("edge.test", lab.Web2)
	box := p.Sandbox("a").Activate(lab.DefaultDeny(
		lab.Deny("evil.test"), lab.Allow("good.test"), lab.Allow("narrow.test", 8443), lab.Allow("front.test"), lab.Allow("www.test"),
		lab.Allow("nowhere.test"), lab.Allow(lab.Other), lab.Deny("198.18.0.0/15")))

	// An allowed name needs no lookup, and goes to its own address.
	box.Served("good.test", lab.Web, 443)
	box.Steered("good.test", lab.Web2, 443, lab.Web)
	box.Rejected("nowhere.test", lab.Web2, 443)
	box.Dropped("198.18.0.1", 443)

	// Towards an address that a rule allows, it goes where the client sent it.
	box.Served("good.test", lab.Other, 80)
	box.Served("nowhere.test", lab.Other, 443)

	// A denied name is refused even on an allowed address, and is not looked up.
	box.Served("unlisted.test", lab.Other, 443)
	box.Rejected("evil.test", lab.Other, 443)
	box.Rejected("evil.test", lab.Other, 8080)
	p.Egress.WaitLog("egress denied", `"target.host":"evil.test"`, `"rule":"egress[0]"`)
	if asked := p.World.Resolver.Asked("evil.test") + p.World.Resolver.Asked("unlisted.test"); asked > 0 {
		t.Errorf("names that no rule allows were looked up %d times", asked)
	}
	box.Rejected("front.test", lab.Web, 443)

	// A lease counts only without a name, and not on the web ports.
	box.Resolves("good.test", lab.Web)
	box.Passes(lab.Web, 8080)
	box.PassesUDP(lab.Web, 443)
	box.Refused(lab.Web, 80)
	box.Refused(lab.Web, 443)
	box.Rejected("unlisted.test", lab.Web, 8443)
	box.Passes(lab.Other, 443)

	box.Served("narrow.test", lab.Web2, 8443)
	box.Rejected("narrow.test", lab.Web2, 443)

	// The target of an allowed name's CNAME resolves, but is no allowed name itself.
	box.Resolves("www.test", lab.Web2)
	box.Resolves("edge.test", lab.Web2)
	box.Served("www.test", lab.Web2, 443)
	box.Rejected("edge.test", lab.Web2, 443)
}

func TestOnlyRulesThatNameAHostLeaveTheKernel(t *testing.T) {
	t.Parallel()
	p := startPod(t)
	box := p.Sandbox("a").Activate(lab.DefaultDeny(lab.Allow(lab.Web)))
	box.Served("evil.test", lab.Web, 443)
	box.Dropped(lab.Other, 443)
	if got := p.Metric("egress_proxy_connections_total"); got != 0 {
		t.Fatalf("the proxy judged %v connections", got)
	}

	p.ConfigMap.Apply(lab.Rules{lab.DenyAlways: "evil.test", lab.AllowAlways: "other.test"})
	box.Rejected("evil.test", lab.Web, 443)
	box.Served("other.test", lab.Other, 443)
	p.Egress.WaitLog("egress denied", `"rule":"deny.always:1"`)

	p.ConfigMap.Apply(lab.Rules{})
	box.Served("evil.test", lab.Web, 443)
	box.Dropped(lab.Other, 443)
}

func TestTheFloorHoldsForTheProxysOwnConnections(t *testing.T) {
	t.Parallel()
	p := startPod(t, lab.Settings{"BLOCK_DOH_443": "true", "DOH_BLOCKLIST": lab.Web2})
	p.World.Zone.Add("mixed.test", lab.Other, lab.Web)
	p.World.Zone.Add("doh.test", lab.Web2)
	box := p.Sandbox("a").Activate(lab.DefaultDeny(lab.Allow("*.test")))
	box.Steered("other.test", lab.Web, 443, lab.Other)
	box.Served("good.test", lab.Web, 8443)
	box.Served("doh.test", lab.Web2, 80)
	box.Rejected("doh.test", lab.Web, 443)
	box.Dropped(lab.Web, 853)

	p.ConfigMap.Apply(lab.Rules{lab.DenyAlways: lab.Other, lab.PortCap: "80\n443"})
	before := len(p.World.Connections())
	box.Rejected("other.test", lab.Web, 443)
	box.Dropped(lab.Other, 443)
	box.Dropped(lab.Web, 8443)
	box.Steered("mixed.test", "203.0.113.99", 443, lab.Web)
	if got := p.World.Connections()[before:]; len(got) != 1 {
		t.Errorf("the origins accepted %v, want one connection", got)
	}
}

func TestRebindingToAnInternalAddress(t *testing.T) {
	t.Parallel()
	p := startPod(t)
	box := p.Sandbox("a").Activate(lab.DefaultDeny(lab.Allow("rebind.test")))
	rebind := func(address string) { p.World.Zone.AddTTL("rebind.test", 0, address) }
	rebind(lab.Web)
	box.Resolves("rebind.test", lab.Web)
	box.Served("rebind.test", lab.Web, 443)

	for _, internal := range []string{lab.Cluster, lab.LinkLocal, "100.64.0.9", "172.16.0.9", "192.168.0.9"} {
		rebind(internal)
		box.Rejected("rebind.test", lab.Web, 443)
		box.Resolves("rebind.test", internal)
		box.Rejected("rebind.test", internal, 8443)
		box.Refused(internal, 8080)
		if p.World.Dialled(internal) {
			t.Fatalf("the proxy dialled %s", internal)
		}
	}
	p.Egress.WaitLog("egress denied", `"rule":"internal"`)

	rebind(lab.Cluster)
	box.PutPolicy(lab.DefaultDeny(lab.Allow("rebind.test"), lab.Allow(lab.Cluster))).OK()
	box.Steered("rebind.test", lab.Web, 443, lab.Cluster)
	box.PutPolicy(lab.DefaultDeny(lab.Allow("rebind.test"))).OK()
	p.ConfigMap.Apply(lab.Rules{"leasable.cidrs": "10.96.0.0/24"})
	box.Steered("rebind.test", lab.Web, 443, lab.Cluster)
}

func TestThePodAndSiblingsAreNeverDialled(t *testing.T) {
	t.Parallel()
	p := newPod(t)
	p.ConfigMap.Publish(lab.Rules{lab.AllowAlways: "0.0.0.0/1\n128.0.0.0/2\n192.0.0.0/8\nrebind.test", "leasable.cidrs": "0.0.0.0/0"})
	p.Egress.Start()
	box, sibling := p.Sandbox("a").Activate(lab.DefaultAllow()), p.Sandbox("b").Activate(lab.DefaultAllow())
	var reached atomic.Int32
	for _, host := range []*lab.Host{p.Pod, sibling.Host} {
		host.Serve(80, func(conn net.Conn) { reached.Add(1); lab.Echo(conn) })
	}
	local := []string{"127.0.0.1", "127.8.8.8", "0.0.0.0", lab.Gateway, lab.PodAddress, sibling.IP}
	for _, address := range local {
		p.Pod.Passes(address, 80)
		p.World.Zone.AddTTL("rebind.test", 0, address)
		box.Rejected("rebind.test", lab.Web, 80)
	}
	if got := int(reached.Load()); got != len(local) {
		t.Errorf("%d connections arrived, want only the pod's own %d", got, len(local))
	}
	box.Dropped(sibling.IP, 80)
}

func TestRotatingCDN(t *testing.T) {
	t.Parallel()
	p := startPod(t)
	var turn atomic.Int32
	p.World.Resolver.Handle(func(query *dns.Msg) *dns.Msg {
		if query.Question[0].Name == "cdn.test." {
			p.World.Zone.AddTTL("cdn.test", 0, fmt.Sprintf("198.18.0.%d", turn.Add(1)))
		}
		return p.World.Zone.Answer(query)
	})
	for uid, policy := range map[string]string{"rules": lab.DefaultDeny(lab.Allow("cdn.test")), "lists": `{"allow_out":["cdn.test"]}`} {
		box := p.Sandbox(uid).Activate(policy)
		stale := box.Lookup("cdn.test").Addresses()[0]
		held := box.Session("cdn.test", stale, 443)
		for range 5 {
			box.Get("https://cdn.test/").OK()
		}
		box.Steered("cdn.test", stale, 443, fmt.Sprintf("198.18.0.%d", turn.Load()+1))
		box.PutPolicyDropping(policy).OK()
		held.Continues()
	}
}

func TestTheNextAddressIsTried(t *testing.T) {
	t.Parallel()
	p := startPod(t)
	const refusing, silent = "198.18.0.1", "198.18.0.2"
	p.World.MustRun("nft", `add table ip origin; add chain ip origin in { type filter hook input priority 0; };
		add rule ip origin in ip daddr `+silent+` drop; add rule ip origin in ip daddr `+refusing+` meta l4proto tcp reject with tcp reset`)
	p.World.Zone.Add("flaky.test", refusing, silent, lab.Web)
	p.World.Zone.Add("down.test", refusing)
	box := p.Sandbox("a").Activate(lab.DefaultDeny(lab.Allow("*.test")))
	box.Steered("flaky.test", refusing, 443, lab.Web)

	box.Rejected("down.test", lab.Web, 443)
	p.World.Resolver.Fail(dns.RcodeServerFailure)
	box.Rejected("other.test", lab.Other, 443)
	if got := p.Metric("egress_proxy_connections_total", `verdict="failed"`); got != 2 {
		t.Errorf("%v connections count as failed, want 2", got)
	}
}
