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
func (op operator) agrees(uid string, from *lab.Host, addresses []string, headers ...string) {
	op.t.Helper()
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
			if op.API.Call(http.MethodGet, inspect.Prefix+"explain?"+query.Encode(), nil, headers...).OK().Decode(&e); e.Allowed {
				allowed = append(allowed, func() { flow.passes(address, flow.port) })
				continue
			}
			probes.Go(func() {
				if flow.probe(address, flow.port) == lab.Passes {
					op.t.Errorf("%v passes, and explain says %+v", query, e)
				}
			})
		}
	}
	probes.Wait()
	if len(allowed) == 0 || len(allowed) == 5*len(addresses) {
		op.t.Fatalf("explain allows %d flows, which tells nothing", len(allowed))
	}
	for _, passes := range allowed {
		passes()
	}
}

func TestExplainAgreesWithPackets(t *testing.T) {
	t.Parallel()
	for _, mode := range []string{modeNFT, modeProxy} {
		t.Run(mode, func(t *testing.T) {
			op := newOperator(t)
			op.World.Zone.Add("narrow.test", lab.Web2)
			op.ConfigMap.Publish(lab.Rules{lab.DenyAlways: "198.51.100.66\n", lab.AllowAlways: "198.51.100.99\n", lab.PortCap: "443\n853\n8080\n"})
			op.Egress.Start(lab.Settings{"MODE": mode})
			for i, policy := range []string{
				lab.DefaultDeny(lab.Allow("narrow.test", 8080), lab.Allow("*.test"), lab.Allow(lab.Other, 443), lab.Deny("198.51.100.0/24")),
				`{"egress":[{"action":"allow","target":"nar*.test","ports":[443]},{"action":"allow","target":"nar*.test","ports":["8000-9000"]},
					{"action":"allow","target":"web.test","ports":["400-500"]},{"action":"allow","target":"db.test"},
					{"action":"allow","target":"` + lab.Other + `","ports":["1024-65535"]},{"action":"deny","target":"198.51.100.0/24"}]}`,
				lab.DefaultAllow(lab.Deny("", 8080), lab.Deny(lab.Other)),
				`{"allow_out":["web.test","db.test","narrow.test","198.51.100.0/24"],"deny_out":["` + lab.Web2 + `"]}`,
			} {
				box := op.Sandbox(fmt.Sprint("box-", i)).Activate(policy)
				box.Resolves("web.test", lab.Web)
				box.Resolves("narrow.test", lab.Web2)
				box.Resolves("db.test", lab.Cluster)
				op.agrees(box.UID, box.Host, []string{lab.Web, lab.Web2, lab.Other, lab.Cluster, "198.51.100.66", "198.51.100.99"})
			}
		})
	}
}

func TestExplainChangesNothing(t *testing.T) {
	op := newOperator(t)
	op.ConfigMap.Publish(lab.Rules{lab.DenyAlways: "# the cluster\n10.96.0.0/12\n"})
	op.Egress.Start()
	box := op.Sandbox("a").Activate(lab.DefaultDeny(lab.Allow("db.test"), lab.Allow("web.test")))

	op.says("explain a web.test", 0, "allowed: web.test:443 over tcp from a, by egress[1]", lab.Web)
	op.says("explain "+box.IP+" db.test:443", 1, "by deny.always:2", lab.Cluster)
	op.says("explain lab/a other.test", 1, "by default")
	op.says("explain nobody web.test", 2, "no subject")
	box.Dropped(lab.Web, 443)
	if asked := op.World.Resolver.Asked("other.test"); asked > 0 {
		t.Errorf("a denied name was resolved %d times", asked)
	}
	op.suggests("a")

	box.Resolves("web.test", lab.Web)
	box.Passes(lab.Web, 443)
	op.says("explain a "+lab.Web, 0, "held now through web.test")
	op.says("subjects a", 0, "State active", "Lookups 1, 0 denied", lab.Web+" all 1m", "web.test")

	op.ConfigMap.Publish(lab.Rules{lab.DenyAlways: "10.96.0.0/12\nnew.test\n"})
	op.soonSays("explain a "+lab.Web, "denied: ", "a reload dropped the lease through web.test")
}

func TestBadRequestsGetOneLine(t *testing.T) {
	op := newOperator(t)
	op.Egress.Start()
	policy := lab.DefaultDeny()
	for _, uid := range []string{"a", "b"} {
		op.Act(op.Sandbox(uid).BindingEnvelope(&policy).With("twin", "sandbox", "name")).OK()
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
		op.API.Get(inspect.Prefix+path).Want(want.status, want.text)
	}
	op.says("quarantine twin", 2, "stands for 2 subjects")
	op.says("quarantine ../a", 2, "no subject")
	op.says("subjects", 0, "a twin denying", "b twin denying")
}
