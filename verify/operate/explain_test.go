package operate

import (
	"fmt"
	"net/http"
	"net/url"
	"sync"
	"testing"

	"fastlet-egress/subjects/api/inspect"
	"fastlet-egress/verify/lab"
)

// agrees holds explain to what becomes of real packets to each address and port.
func (d desk) agrees(uid string, from *lab.Host, addresses []string, headers ...string) {
	d.t.Helper()
	var probes sync.WaitGroup
	var allowed []func()
	for _, address := range addresses {
		for _, flow := range []struct {
			protocol string
			port     int
			probe    func(string, int) lab.Outcome
			passes   func(string, int)
		}{
			{"tcp", 25, from.TCP, from.Passes}, {"tcp", 443, from.TCP, from.Passes}, {"tcp", 853, from.TCP, from.Passes},
			{"tcp", 8080, from.TCP, from.Passes}, {"udp", lab.UDPPort, from.UDP, from.PassesUDP},
		} {
			var e inspect.Explanation
			query := url.Values{"subject": {uid}, "target": {lab.HostPort(address, flow.port)}, "protocol": {flow.protocol}}
			if d.API.Call(http.MethodGet, inspect.Prefix+"explain?"+query.Encode(), nil, headers...).OK().Decode(&e); e.Allowed {
				allowed = append(allowed, func() { flow.passes(address, flow.port) })
				continue
			}
			probes.Go(func() {
				if flow.probe(address, flow.port) == lab.Passes {
					d.t.Errorf("%v passes, and explain says %+v", query, e)
				}
			})
		}
	}
	probes.Wait()
	if len(allowed) == 0 || len(allowed) == 5*len(addresses) {
		d.t.Fatalf("explain allows %d flows, which tells nothing", len(allowed))
	}
	for _, passes := range allowed {
		passes()
	}
}

func TestExplainAgreesWithPackets(t *testing.T) {
	t.Parallel()
	for _, mode := range []string{modeNFT, modeProxy} {
		t.Run(mode, func(t *testing.T) {
			d := newDesk(t)
			d.World.Zone.Add("narrow.test", lab.Web2)
			d.ConfigMap.Publish(lab.Rules{lab.DenyAlways: "198.51.100.66\n", lab.AllowAlways: "198.51.100.99\n", lab.PortCap: "443\n853\n8080\n"})
			d.Egress.Start(lab.Settings{"MODE": mode})
			for i, policy := range []string{
				lab.DefaultDeny(lab.Allow("narrow.test", 8080), lab.Allow("*.test"), lab.Allow(lab.Other, 443), lab.Deny("198.51.100.0/24")),
				lab.DefaultAllow(lab.Deny("", 8080), lab.Deny(lab.Other)),
				`{"allow_out":["web.test","db.test","narrow.test","198.51.100.0/24"],"deny_out":["` + lab.Web2 + `"]}`,
			} {
				box := d.Sandbox(fmt.Sprint("box-", i)).Activate(policy)
				box.Resolves("web.test", lab.Web)
				box.Resolves("narrow.test", lab.Web2)
				box.Resolves("db.test", lab.Cluster)
				d.agrees(box.UID, box.Host, []string{lab.Web, lab.Web2, lab.Other, lab.Cluster, "198.51.100.66", "198.51.100.99"})
			}
		})
	}
}

func TestExplainChangesNothing(t *testing.T) {
	d := newDesk(t)
	d.ConfigMap.Publish(lab.Rules{lab.DenyAlways: "# the cluster\n10.96.0.0/12\n"})
	d.Egress.Start()
	box := d.Sandbox("a").Activate(lab.DefaultDeny(lab.Allow("db.test"), lab.Allow("web.test")))

	d.says("explain a web.test", 0, "allowed: web.test:443 over tcp from a, by egress[1]", lab.Web)
	d.says("explain "+box.IP+" db.test:443", 1, "by deny.always:2", lab.Cluster)
	d.says("explain lab/a other.test", 1, "by default")
	d.says("explain nobody web.test", 2, "no subject")
	box.Dropped(lab.Web, 443)
	if asked := d.World.Resolver.Asked("other.test"); asked > 0 {
		t.Errorf("a denied name was resolved %d times", asked)
	}
	d.suggests("a")

	box.Resolves("web.test", lab.Web)
	box.Passes(lab.Web, 443)
	d.says("explain a "+lab.Web, 0, "held now through web.test")
	d.says("subjects a", 0, "State active", "Lookups 1, 0 denied", lab.Web+" all 1m", "web.test")
}

func TestBadRequestsGetOneLine(t *testing.T) {
	d := newDesk(t)
	d.Egress.Start()
	policy := lab.DefaultDeny()
	for _, uid := range []string{"a", "b"} {
		d.Act(d.Sandbox(uid).BindingEnvelope(&policy).With("twin", "sandbox", "name")).OK()
	}
	for path, want := range map[string]struct {
		status int
		text   string
	}{
		"explain?target=a.test":                        {400, "subject: required"},
		"explain?subject=a&target=a%0Ab":               {400, `"a\nb"`},
		"explain?subject=a&target=a.test&protocol=gre": {400, "want tcp"},
		"events?subjet=a":                              {400, "unknown parameter"},
		"events?subject=":                              {400, "subject: required"},
		"events?after=-1":                              {400, "after"},
		"events?denied=maybe":                          {400, "denied"},
		"events?%zz":                                   {400, "query"},
		"suggest?subject=c":                            {404, "no subject"},
		"subjects/twin":                                {409, `["a" "b"]`},
	} {
		d.API.Get(inspect.Prefix+path).Want(want.status, want.text)
	}
	d.says("quarantine twin", 2, "stands for 2 subjects")
	d.says("quarantine ../a", 2, "no subject")
	d.says("subjects", 0, "a twin denying", "b twin denying")
}
