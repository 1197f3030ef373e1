package tenants

import (
	"net/http"
	"testing"

	"github.com/miekg/dns"

	"fastlet-egress/verify/lab"
)

const serverA, serverB = "198.51.100.53", "198.51.100.54"

// addServer starts a resolver that gives every name under .test one address.
func (p pod) addServer(address, answer string) *lab.Resolver {
	zone := new(lab.Zone)
	zone.Add("*.test", answer)
	return p.World.AddResolver(address, zone)
}

func (p pod) lookupFails(box *lab.Sandbox, name string) {
	p.t.Helper()
	if got := box.Lookup(name); got.Rcode != dns.RcodeServerFailure {
		p.t.Fatalf("%s: %s: got %s %v, want SERVFAIL", box.UID, name, got.Code(), got.Addresses())
	}
}

func TestEachTenantHasItsOwnResolvers(t *testing.T) {
	t.Parallel()
	p := startPod(t, nil)
	first, second := p.addServer(serverA, lab.Web2), p.addServer(serverB, lab.Other)
	a, b := p.Sandbox("a").Activate(tenant("203.0.113.0/24", serverA)), p.Sandbox("b").Activate(tenant("203.0.113.0/24", serverB))
	plain := p.Sandbox("plain").Activate(lab.DefaultDeny(lab.Allow("a.test")))
	for range 2 {
		a.Resolves("a.test", lab.Web2)
		plain.Resolves("a.test", lab.Web)
		b.Resolves("a.test", lab.Other)
	}
	for _, resolver := range []*lab.Resolver{first, second, p.World.Resolver} {
		if got := resolver.Asked("a.test"); got != 1 {
			t.Errorf("%s was asked %d times, want once", resolver.Address, got)
		}
	}
	if got, err := a.Exchange("tcp", serverB, lab.Query("b.test", dns.TypeA), lab.Patience); err != nil || second.Asked("b.test") > 0 {
		t.Errorf("a tenant chose another's resolver: %v, %v", got.Msg, err)
	}

	// egress_ip alone decides: no answer opens anything, nor does being a resolver.
	b.Passes(lab.Web, 443)
	b.PassesUDP(lab.Web2, lab.UDPPort)
	b.Dropped(lab.Other, 443)
	b.Dropped(serverB, 443)

	a.PutPolicy(tenant(lab.Web, serverB)).OK()
	a.Resolves("a.test", lab.Other)
	first.Fail(dns.RcodeServerFailure)
	a.PutPolicy(tenant(lab.Web, serverA, serverB)).OK()
	a.Resolves("next.test", lab.Other)

	// Our own resolvers are no fallback.
	a.PutPolicy(tenant(lab.Web, serverA)).OK()
	p.lookupFails(a, "private.test")
	a.PutPolicy(tenant(lab.Web)).OK()
	a.NXDomain("private.test")
	a.Passes(lab.Web, 443)
	if p.World.Resolver.Asked("private.test") > 0 {
		t.Error("a tenant's name reached our resolver")
	}
}

func TestWhichServersMayBeAsked(t *testing.T) {
	t.Parallel()
	const shared, leasable = "10.96.0.53", "10.97.0.53"
	rules := lab.Rules{lab.DenyAlways: serverB, lab.AllowAlways: shared + "\n127.0.0.0/8\n172.30.0.0/24", "leasable.cidrs": "10.97.0.0/16"}
	p := startPod(t, rules)
	box, sibling := p.Sandbox("a"), p.Sandbox("b").Activate("{}")
	for _, server := range []string{
		serverB, "::ffff:" + serverB, lab.Cluster, lab.LinkLocal, "127.0.0.1", "::1", "0.0.0.0", lab.Gateway, lab.PodAddress, sibling.IP,
		serverA + ":53", serverA + "/32", "dns.test",
	} {
		box.SetBinding(tenant(lab.Web, serverA, server)).Want(http.StatusBadRequest, "dns[1]")
	}
	p.put("team", tenant(lab.Web, serverB)).Want(http.StatusCreated)
	box.SetBinding(naming("team")).Want(http.StatusBadRequest, "dns[0]", "deny.always:1")

	first := p.addServer(shared, lab.Web2)
	p.addServer(leasable, lab.Other)
	box.Activate(tenant(lab.Web, shared, leasable)).Resolves("a.test", lab.Web2)
	rules[lab.AllowAlways] = ""
	p.ConfigMap.Apply(rules)
	box.Resolves("a.test", lab.Other)

	rules[lab.DenyAlways] = leasable
	p.ConfigMap.Apply(rules)
	p.lookupFails(box, "a.test")

	// The sandbox goes on, through a restart and its replay too.
	p.Egress.Restart()
	box.Activate(tenant(lab.Web, shared, leasable)).Passes(lab.Web, 443)
	p.lookupFails(box, "b.test")
	if got := len(first.Questions()); got != 1 {
		t.Errorf("the first server got %d questions, want the one from before it was forbidden", got)
	}
}

func TestATenantsResolverCannotOutrankTheOperator(t *testing.T) {
	t.Parallel()
	for _, mode := range []string{"dns+nft", "dns+nft+proxy"} {
		t.Run(mode, func(t *testing.T) {
			t.Parallel()
			p := startPod(t, lab.Rules{lab.DenyAlways: "evil.test\n198.18.0.0/24", lab.AllowAlways: "shared.test"}, lab.Settings{"MODE": mode})
			p.World.Zone.Alias("shared.test", "edge.test")
			p.World.Zone.Add("edge.test", lab.Web2)
			server := p.addServer(serverA, lab.Other)
			server.Zone.Alias("front.test", "evil.test")
			server.Zone.Alias("borrowed.test", "shared.test")
			box := p.Sandbox("a").Activate(tenant("198.18.0.0/15", serverA))

			box.NXDomain("evil.test")
			box.NXDomain("front.test")
			box.Passes("198.18.1.1", 443)
			box.Dropped("198.18.0.1", 443)
			box.Resolves("shared.test", lab.Web2)
			box.Served("shared.test", lab.Web2, 443)
			if server.Asked("evil.test")+server.Asked("shared.test") > 0 {
				t.Error("the tenant's resolver was asked for one of the operator's names")
			}

			// Neither a link of the operator's name nor a link to it carries its lease over.
			box.Resolves("edge.test", lab.Other)
			box.Resolves("borrowed.test", lab.Other)
			box.DroppedUDP(lab.Other, lab.UDPPort)
			if mode == "dns+nft+proxy" {
				box.Steered("shared.test", lab.Other, 443, lab.Web2)
				box.Served("own.test", "198.18.1.1", 443)
				box.Rejected("edge.test", lab.Other, 443)
			}
		})
	}
}
