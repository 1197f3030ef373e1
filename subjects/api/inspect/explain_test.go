package inspect

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"testing"
	"time"

	"fastlet-egress/internal/policy"
	"fastlet-egress/overlay"
	"fastlet-egress/subjects"
	"fastlet-egress/subjects/leases"
)

var zone = map[policy.Name][]string{
	"web.test":   {"203.0.113.10"},
	"db.test":    {"192.168.1.5"},
	"svc.test":   {"172.16.0.5"},
	"vault.test": {"10.96.0.10"},
	"mixed.test": {"10.96.0.10", "203.0.113.10", "203.0.113.11"},
	"cdn.test":   {"edge.test", "203.0.113.12"},
	"edge.test":  {"203.0.113.12"},
	"sly.test":   {"evil.test", "203.0.113.13"},
	"open.test":  {"198.51.100.7"},

	"store.prod.svc.test": {"172.16.0.6"},
	"db.prod.svc.test":    {"192.168.1.6"},
}

func answerFor(name policy.Name) policy.Resolution {
	found, expires := policy.Resolution{Name: name}, time.Now().Add(time.Hour)
	for _, text := range zone[name] {
		if addr, err := netip.ParseAddr(text); err == nil {
			found.Addrs = append(found.Addrs, policy.TimedAddr{Addr: addr, Expires: expires})
		} else {
			found.Chain = append(found.Chain, policy.Hop{Target: policy.Name(text), Expires: expires})
		}
	}
	return found
}

func testOverlay(t *testing.T) *policy.Overlay {
	revision, report := overlay.Parse(overlay.Files{
		"deny.always": []byte("evil.test\n10.96.0.0/12\n"), "allow.always": []byte("open.test\n198.51.100.99\n"),
		"reachable.ports.cap": []byte("22\n80\n443\n853\n5432\n"), "leasable.cidrs": []byte("172.16.0.0/24\n"),
	})
	if err := report.Err(); err != nil {
		t.Fatal(err)
	}
	return revision.Overlay
}

// newCase fails the test if a name that the rules deny is ever resolved.
func newCase(t *testing.T, pod policy.Pod, text string, lookedUp ...policy.Name) Case {
	gateway := netip.MustParseAddr("172.30.0.1")
	pod.Addrs = []netip.Addr{gateway}
	if !pod.Sidecar {
		pod.SlotNets = []netip.Prefix{netip.MustParsePrefix("172.30.0.0/24")}
	}
	parsed, err := policy.ParseLenient([]byte(text))
	if err != nil {
		t.Fatal(err)
	}
	rules, book := policy.Evaluator{Pod: &pod, Overlay: testOverlay(t), Policy: parsed}, leases.NewBook(time.Minute)
	for _, name := range lookedUp {
		edit, _ := book.Admit(rules, []leases.Answer{{Resolution: answerFor(name)}}, time.Now())
		edit.Apply()
	}
	return Case{
		Subject:    subjects.Description{UID: "a", State: subjects.Active, Gateway: gateway, Rules: rules, Book: book},
		Exceptions: Exceptions{PodPorts: policy.PortsOf(8080)},
		Resolve: func(_ context.Context, name policy.Name, _ []netip.Addr, _ bool) (policy.Resolution, error) {
			if !book.Lookup(rules, name, time.Now()).Allowed {
				t.Errorf("%s is denied, and was resolved", name)
			}
			if name == "down.test" {
				return policy.Resolution{}, errors.New("timeout")
			}
			return answerFor(name), nil
		},
	}
}

// explains takes rows of a target, perhaps with a protocol and a method, and texts that its summary has.
func explains(t *testing.T, c Case, rows ...[]string) {
	t.Helper()
	for _, row := range rows {
		words := append(strings.Fields(row[0]), "", "")
		target, err := ParseTarget(words[0], words[1])
		if err == nil {
			target, err = target.WithMethod(words[2])
		}
		if err != nil {
			t.Fatal(err)
		}
		version := c.Subject.Book.Version()
		e := c.Explain(t.Context(), target)
		summary := fmt.Sprintf("<%v %s> %+v", e.Allowed, e.Rule, e)
		for _, want := range row[1:] {
			if !strings.Contains(summary, want) {
				t.Errorf("%s: %q is not in %s", row[0], want, summary)
			}
		}
		if c.Subject.Book.Version() != version {
			t.Errorf("%s: explaining changed the lease book", row[0])
		}
	}
}

const typical = `{"egress":[
	{"action":"deny","target":"no.wild.test"}, {"action":"allow","target":"*.wild.test"},
	{"action":"allow","target":"web.test"}, {"action":"allow","target":"db.test"},
	{"action":"allow","target":"svc.test","ports":[5432]}, {"action":"allow","target":"vault.test"},
	{"action":"allow","target":"mixed.test"}, {"action":"allow","target":"cdn.test"},
	{"action":"allow","target":"sly.test"}, {"action":"deny","target":"198.51.100.0/24"},
	{"action":"deny","ports":[80]}, {"action":"allow","target":"down.test"}]}`

func TestExplainNamesTheRuleAndTheWayOut(t *testing.T) {
	explains(t, newCase(t, policy.Pod{}, typical),
		[]string{"web.test", "<true egress[2]>", "the sandbox's own lookup earns one"},
		[]string{"other.test:25", "<false default>", `add the rule {"action":"allow","target":"other.test","ports":[25]}`, "port_cap"},
		[]string{"wild.test", "<false default>", "*.wild.test matches only the names below it"},
		[]string{"no.wild.test", "<false egress[0]>", "replace egress[0]"},
		[]string{"x.wild.test", "<true egress[1]>", "no IPv4 address"},
		[]string{"evil.test", "<false deny.always:1>"},
		[]string{"sly.test", "<false deny.always:1>", "CNAME chain is denied: evil.test"},
		[]string{"vault.test", "<false deny.always:2>", "leaves out 10.96.0.10"},
		[]string{"vault.test:25", "add 25 to reachable.ports.cap, for every sandbox; then narrow deny.always:2", `"target":"10.96.0.10","ports":[25]`},
		[]string{"mixed.test", "<true egress[6]>", "[203.0.113.10 203.0.113.11]", "Only some"},
		[]string{"db.test", "<false default>", "opens no internal address"},
		[]string{"svc.test:5432", "<true egress[4]>"},
		[]string{"svc.test:22", "<false default>", "add 22 to the ports of egress[4]"},
		[]string{"svc.test:5432 udp", "<false default>", "only TCP"},
		[]string{"web.test:25", "<false port_cap>", "add 25 to reachable.ports.cap"},
		[]string{"web.test:25 udp", "<true egress[2]>"},
		[]string{"web.test:853", "<false dot>"},
		[]string{"http://web.test/x", "<false egress[10]>", "(deny ports 80)"},
		[]string{"open.test:80", "<true allow.always:1>"},
		[]string{"198.51.100.99", "<true allow.always:2>"},
		[]string{"198.51.100.1", "<false egress[9]>", "ahead of egress[9]"},
		[]string{"203.0.113.10", "<false default>", "no lookup has led to this address"},
		[]string{"203.0.113.10:53 udp", "<false dns_port>"},
		[]string{"172.30.0.1:53 udp", "<true dns_port>"},
		[]string{"172.30.0.1:8080", "<true POD_PORTS>"},
		[]string{"172.30.0.1:22", "<false local>", "add 22 to POD_PORTS"},
		[]string{"172.30.0.1 icmp", "<true local>"},
		[]string{"172.30.0.9:8080", "<false local>"},
		[]string{"[2001:db8::1]:443", "<false ipv6>"},
		[]string{"down.test", "<false egress[11]>", "looking it up fails: timeout"},
	)
}

func TestExplainKnowsTheBook(t *testing.T) {
	explains(t, newCase(t, policy.Pod{}, typical, "web.test", "cdn.test", "open.test"),
		[]string{"203.0.113.10:22", "<true egress[2]>", "held now through web.test"},
		[]string{"198.51.100.7", "<true allow.always:1>"},
		[]string{"edge.test", "<true egress[7]>", "alias"},
	)
}

func TestExplainThroughTheProxy(t *testing.T) {
	explains(t, newCase(t, policy.Pod{Proxy: true}, typical, "web.test", "cdn.test"),
		[]string{"web.test", "<true egress[2]>", "by its SNI or Host"},
		[]string{"203.0.113.10", "<false default>", "connect by the name web.test"},
		[]string{"203.0.113.10:22", "<true egress[2]>"},
		[]string{"203.0.113.10:443 udp", "<true egress[2]>", "takes only TCP"},
		[]string{"edge.test", "<false default>", `add the rule {"action":"allow","target":"edge.test","ports":[443]}`},
		[]string{"edge.test:22", "<true egress[7]>", "only if the client sends no SNI"},
		[]string{"db.test", "<false internal>", "leasable.cidrs"},
		[]string{"vault.test", "<false deny.always:2>", "the kernel drops it first"},
	)
}

func TestExplainWalksTheSearchList(t *testing.T) {
	for _, proxy := range []bool{false, true} {
		pod := policy.Pod{Proxy: proxy, SearchDomains: []policy.Name{"prod.svc.test", "svc.test"}}
		explains(t, newCase(t, pod, `{"egress":[{"action":"allow","target":"store.prod.svc.test"},{"action":"allow","target":"db"},
			{"action":"allow","target":"web.test"},{"action":"allow","target":"gone.test"}]}`),
			[]string{"store:80", "<true egress[0]>", "makes store into store.prod.svc.test"},
			[]string{"store.prod:80", "<true egress[0]>"},
			[]string{"store.:80", "<false default>"},
			[]string{"db:80", "<false default>", `"target":"db.prod.svc.test"`, "one of: db.prod.svc.test, db.svc.test"},
			[]string{"web.test", "<true egress[2]>", "FullName: "},
			[]string{"gone.test", "<true egress[3]>", "no IPv4 address"},
			[]string{"other.test", "<false default>", `"target":"other.test"`})
		explains(t, newCase(t, pod, `{"defaultAction":"allow","egress":[{"target":"172.16.0.6"},{"target":"db.prod.svc.test"}]}`),
			[]string{"store:80", "<false egress[0]>"}, []string{"db:80", "<false egress[1]>"}, []string{"db.prod:80", "<false egress[1]>"})
		explains(t, newCase(t, pod, `{"egress":[{"target":"store"},{"action":"allow","target":"*.prod.svc.test"}]}`),
			[]string{"store:80", map[bool]string{false: "<true egress[1]>", true: "<false egress[0]>"}[proxy]})
	}
}

func TestExplainFollowsTheProxysOtherRoutes(t *testing.T) {
	explains(t, newCase(t, policy.Pod{Proxy: true}, `{"egress":[{"action":"allow","target":"web.test"},
		{"action":"allow","target":"db.test"},{"action":"allow","target":"192.168.1.5"}]}`, "web.test"),
		[]string{"db.test", "<true egress[2]>", "the address that the client chose"},
		[]string{"203.0.113.10:443", "<false default>", "except for SSH"},
		[]string{"ssh://203.0.113.10:443", "<true egress[0]>"})
}

func TestExplainShowsJoinedAndInvalidRules(t *testing.T) {
	explains(t, newCase(t, policy.Pod{}, `{"egress":[{"action":"allow","target":"web.test","ports":[22]},
		{"action":"allow","target":"web.test","ports":["440-450"]},{"action":"allow","target":"https://cdn.test"}]}`),
		[]string{"web.test", "<true egress[0]>", "joined rules open TCP 22, 440-450"},
		[]string{"cdn.test", "<false default>", "An invalid rule allows nothing: egress[2].target"})
}

func TestExplainJudgesRequests(t *testing.T) {
	const text = `{"egress":[{"action":"allow","target":"cdn.test"},
		{"action":"allow","target":"web.test","http":[{"methods":["GET"]},{"methods":["POST"],"paths":["/us/*"]}]}]}`
	explains(t, newCase(t, policy.Pod{Interception: policy.Interception{HasCA: true}}, text, "web.test"),
		[]string{"https://web.test/them?token=1", "<true egress[1]>", "Method:GET Path:/them "},
		[]string{"https://web.test/us/x tcp post", "<true egress[1]>"},
		[]string{"https://web.test/them tcp POST", "<false egress[1]>", `add {"methods":["POST"],"paths":["/them"]} to the http of egress[1]`},
		[]string{"http://web.test/us/%2e%2e/them tcp POST", "<false egress[1]>", "ambiguous segments"},
		[]string{"wss://web.test/chat", "<false egress[1]>", `"upgrade":true`},
		[]string{"web.test", "<true egress[1]>", "GET on any path, POST on /us/*"},
		[]string{"web.test:22", "<false default>", "egress[1] has http"},
		[]string{"web.test:443 udp", "<false default>", "earns none"},
		[]string{"ssh://web.test:443", "<false default>"},
		[]string{"https://cdn.test/../x tcp DELETE", "<true egress[0]>", "Method: "})
	explains(t, newCase(t, policy.Pod{}, text),
		[]string{"https://web.test/", "<false egress[1]>", "no certificate authority"}, []string{"http://web.test/", "<true egress[1]>"})
}

type boundHost policy.Name

func (b boundHost) Binds(tls bool, host policy.Name) bool { return tls && host == policy.Name(b) }

func TestExplainKnowsWhatAVaultChanges(t *testing.T) {
	c := newCase(t, policy.Pod{Interception: policy.Interception{Enabled: true, HasCA: true}}, typical, "cdn.test")
	c.Subject.Rules.Vault = boundHost("web.test")
	explains(t, c,
		[]string{"https://web.test/", "<true egress[2]>", "a credential is bound to the host, so the proxy reads"},
		[]string{"cdn.test", "<true egress[7]>", "the address and its lease decide"},
		[]string{"203.0.113.12", "<true egress[7]>"},
		[]string{"web.test:22", "<true egress[2]>", "not in use"})
}

func TestExplainSpeaksThePolicysDialect(t *testing.T) {
	explains(t, newCase(t, policy.Pod{}, `{"allow_out":["*.test"],"deny_out":["web.test"]}`),
		[]string{"web.test", "<false deny_out[0]>"},
		[]string{"a.example", `add "a.example" to allow_out`},
		[]string{"cdn.test", "<true allow_out[0]>", `add "cdn.test" to deny_out`})
	explains(t, newCase(t, policy.Pod{}, `{"allow_internet_access":false}`), []string{"web.test", "<false no_dns>", "allow_internet_access"})
	explains(t, newCase(t, policy.Pod{}, `{"dns":["192.0.2.53"],"egress_ip":["203.0.113.12"]}`),
		[]string{"web.test", "<false default>", `add "203.0.113.10" to egress_ip`, "own servers, 192.0.2.53"},
		[]string{"cdn.test", "<true egress_ip[0]>"})
}

func TestExplainInASidecar(t *testing.T) {
	explains(t, newCase(t, policy.Pod{Sidecar: true}, `{"egress":[{"action":"allow","target":"2001:db8::/32"}]}`),
		[]string{"127.0.0.1:9", "<true local>"}, []string{"::1", "<true local>"}, []string{"172.30.0.1:9", "<true local>"},
		[]string{"2001:db8::1", "<true egress[0]>"}, []string{"203.0.113.10", "<false default>"})
	explains(t, newCase(t, policy.Pod{Sidecar: true, NamesOnly: true}, typical),
		[]string{"vault.test:25", "<true MODE=dns>"}, []string{"evil.test", "<false deny.always:1>"})
}

func TestTheChainedProxyIsClosedEvenToAllowAlways(t *testing.T) {
	pod := policy.Pod{ChainAddrs: []netip.Addr{netip.MustParseAddr("198.51.100.99")}}
	explains(t, newCase(t, pod, `{"defaultAction":"allow"}`), []string{"198.51.100.99", "<false chained_proxy>", "connect to the host itself"})
}

func TestExplainAClosedSubject(t *testing.T) {
	c := newCase(t, policy.Pod{}, typical)
	c.Resolve, c.Subject.State = nil, subjects.Quarantined
	explains(t, c, []string{"open.test", "<false quarantined>", "egress release a"}, []string{"172.30.0.1:8080", "<false quarantined>"})
	c.Subject.State = subjects.Denying
	explains(t, c, []string{"open.test", "<false inactive>", "data-plane-ready"})
	c.Subject.Rules.Policy = nil
	explains(t, c, []string{"198.51.100.99", "<false inactive>", "no policy"})
}

func TestAnUnresolvedNameIsJudgedAsMostAddressesAre(t *testing.T) {
	for denied, want := range map[string]string{"11.0.0.0/8": "<true default>", "0.0.0.0/0": "<false egress[0]>"} {
		c := newCase(t, policy.Pod{}, `{"defaultAction":"allow","egress":[{"action":"deny","target":"`+denied+`"}]}`)
		c.Resolve = nil
		explains(t, c, []string{"web.test", want, "was not resolved"})
	}
}

func TestParseTarget(t *testing.T) {
	for text, want := range map[string]string{
		"Bücher.TEST.": "xn--bcher-kva.test 443", "a.test:22": "a.test 22", "https://u@a.test:8443/x?y": "a.test 8443", "ssh://a.test": "a.test 22",
		"[::ffff:10.0.0.1]:80": "10.0.0.1 80", "[2001:db8::1]": "2001:db8::1 443", "2001:db8::1:80": "2001:db8::1:80 443",
		"": "want HOST", ":80": "want HOST", "a.test:0": "1 to 65535", "a.test:65536": "1 to 65535", "a.test:https": "1 to 65535",
		"*.a.test": "not a pattern", "10.0.0.0/8": "not a pattern", "a\x1b.test": `cannot contain '\x1b'`, "redis://a.test": "needs a port",
	} {
		target, err := ParseTarget(text, "")
		if got := fmt.Sprintf("%s %d", target.host(), target.Port); err == nil && got != want || err != nil && !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %s, %v; want %s", text, got, err, want)
		}
	}
}
