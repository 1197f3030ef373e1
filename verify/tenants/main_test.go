// Package tenants tests named configs and the dns and egress_ip dialect through
// the real daemon and kernel.
package tenants

import (
	"encoding/json"
	"net/http"
	"testing"

	"fastlet-egress/verify/lab"
)

func TestMain(m *testing.M) { lab.Main(m) }

type pod struct {
	*lab.Lab
	t *testing.T
}

func startPod(t *testing.T, rules lab.Rules, settings ...lab.Settings) pod {
	t.Helper()
	l := lab.New(t)
	l.World.Zone.Add("a.test", lab.Web)
	l.ConfigMap.Publish(rules)
	l.Egress.Capabilities = lab.NetAdminOnly
	l.Egress.Start(settings...)
	return pod{l, t}
}

// tenant writes a policy that reaches one range.
func tenant(reaches string, servers ...string) string {
	text, _ := json.Marshal(map[string][]string{"dns": servers, "egress_ip": {reaches}}) // strings always encode
	return string(text)
}

func document(policy string) string {
	return `{"name":"Team","description":"","config":{"network_policy":` + policy + `}}`
}

func naming(id string) string { return `{"sandbox_config_id":"` + id + `"}` }

func (p pod) config(method, id string, body any) lab.Reply {
	return p.API.Call(method, "/sandbox-configs/"+id, body)
}

func (p pod) put(id, policy string) lab.Reply { return p.config(http.MethodPut, id, document(policy)) }

// reachesOnly tells the versions of a config apart, which each allow lab.Web or lab.Web2.
func reachesOnly(box *lab.Sandbox, address string) {
	box.Passes(address, 443)
	box.Dropped(map[string]string{lab.Web: lab.Web2, lab.Web2: lab.Web}[address], 443)
}
