package operate

import (
	"encoding/json"
	"fmt"
	"io"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"fastlet-egress/internal/events"
	"fastlet-egress/verify/lab"
)

// jsonLines runs a command that prints one object a line.
func jsonLines[T any](op operator, command string) (all []T) {
	op.t.Helper()
	for lines := json.NewDecoder(strings.NewReader(op.says(command+" --json", 0).Stdout)); ; {
		var one T
		if err := lines.Decode(&one); err == io.EOF {
			return all
		} else if err != nil {
			op.t.Fatalf("egress %s: %v", command, err)
		}
		all = append(all, one)
	}
}

// errand is one thing that a sandbox tries. No two share a name, or an address and a port.
type errand struct {
	lookup string // asked first, if set
	sni    string // shown in a ClientHello, if set
	addr   string
	port   int
}

func (e errand) works(box *lab.Sandbox) bool {
	switch {
	case e.lookup != "" && len(box.Lookup(e.lookup).Addresses()) == 0:
		return false
	case e.sni != "":
		_, err := box.Visit(e.sni, e.addr, e.port)
		return err == nil
	case e.port == lab.UDPPort:
		return box.UDP(e.addr, e.port) == lab.Passes
	}
	return box.TCP(e.addr, e.port) == lab.Passes
}

func (e errand) caused(event events.Event) bool {
	if event.Kind == events.Lookup {
		return string(event.Name) == e.lookup
	}
	return event.Destination == netip.MustParseAddrPort(lab.HostPort(e.addr, e.port))
}

func TestAuditReportsExactlyWhatEnforcingDenies(t *testing.T) {
	t.Parallel()
	host := func(n int) string { return fmt.Sprintf("203.0.113.%d", 100+n) }
	errands := []errand{
		{lookup: "fine.test", sni: "fine.test", addr: host(1), port: 443},
		{lookup: "listed.test", sni: "listed.test", addr: host(2), port: 443},
		{lookup: "x.fed.test", sni: "x.fed.test", addr: host(3), port: 443},
		{lookup: "alias.test", sni: "alias.test", addr: host(4), port: 443}, // a CNAME of a listed name
		{lookup: "in-range.test", sni: "in-range.test", addr: host(17), port: 443},
		{lookup: "capped.test", addr: host(5), port: 8080},
		{lookup: "udp.test", addr: host(6), port: lab.UDPPort}, // the cap is for TCP alone
		{addr: "198.51.100.1", port: 443},
		{addr: "198.51.100.2", port: 443},
		{addr: "198.51.100.2", port: lab.UDPPort},
		{addr: "198.51.100.3", port: 8080},
		{sni: "unasked.fed.test", addr: "198.51.100.4", port: 443}, // only the proxy sees this name
	}
	keys := lab.Rules{
		lab.DenyAlways: "listed.test\n198.51.100.2\n203.0.113.116/30\n", lab.DenyAlways + ".feed": "||fed.test^\n", lab.PortCap: "443\n",
	}
	policies := map[string]string{
		"open": lab.DefaultAllow(lab.Deny("unused.example")), "listed": lab.DefaultDeny(lab.Allow("*.test"), lab.Allow("198.51.100.0/24")),
		"allow-out": `{"allow_out": ["*.test", "198.51.100.0/24"]}`,
	}
	for _, mode := range []string{modeNFT, modeProxy} {
		t.Run(mode, func(t *testing.T) {
			op := newOperator(t)
			for _, e := range errands {
				if e.lookup != "" && e.lookup != "alias.test" {
					op.World.Zone.Add(e.lookup, e.addr)
				}
			}
			op.World.Zone.Add("target.fed.test", host(4))
			op.World.Zone.Alias("alias.test", "target.fed.test")
			audited, enforced := lab.Rules{}, lab.Rules{"deny.action": "reject\n"}
			for key, lines := range keys {
				audited["audit."+key], enforced[key] = lines, lines
			}
			op.ConfigMap.Publish(audited)
			op.Egress.Start(lab.Settings{"MODE": mode})
			boxes, hits := map[string]*lab.Sandbox{}, map[string][]events.Event{}
			for uid, policy := range policies {
				boxes[uid] = op.Sandbox(uid).Activate(policy)
				for _, e := range errands {
					if !e.works(boxes[uid]) {
						t.Fatalf("%s: audit rules block %+v", uid, e)
					}
				}
			}
			for _, event := range jsonLines[events.Event](op, "events --would-deny") {
				hits[event.Subject] = append(hits[event.Subject], event)
			}
			op.Egress.WaitLog(`"egress.would_deny"`, `"audit.deny.always.feed:1"`)

			op.ConfigMap.Apply(enforced)
			for uid, box := range boxes {
				for _, e := range errands {
					if reported, denied := slices.ContainsFunc(hits[uid], e.caused), !e.works(box); reported != denied {
						t.Errorf("%s: %+v: reported by audit: %t, denied once enforced: %t", uid, e, reported, denied)
					}
				}
			}
		})
	}
}

func TestAuditSeesWhatIsAlreadyOpen(t *testing.T) {
	op := newOperator(t)
	op.Egress.Start()
	direct := op.Sandbox("direct").Activate(lab.DefaultDeny(lab.Allow("web.test")))
	proxied := op.Sandbox("proxied").Activate(`{"allow_out": ["web.test"]}`)
	direct.Resolves("web.test", lab.Web)
	flow, session := direct.Open("tcp", lab.Web, 8080), proxied.Session("web.test", lab.Web, 443)
	op.says("flows", 0, "direct", "proxied")

	op.ConfigMap.Apply(lab.Rules{"audit.deny.always": "web.test\n"})
	for range 2 {
		flow.Continues()
		session.Continues()
		op.says("flows", 0)
	}
	if hits := op.Metric("egress_audit_hits_total", `kind="flow"`); hits != 2 {
		t.Errorf("two open flows gave %v audit hits", hits)
	}
	direct.Passes(lab.Web, 8080) // the edit has dropped no lease
}
