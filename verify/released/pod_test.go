package released

import (
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"fastlet-egress/verify/lab"
)

const webhookPath = "/denied"

// operatorRules uses every key of the ConfigMap.
var operatorRules = lab.Rules{
	lab.DenyAlways:      lab.Cluster + "\nbad.test\n2001:db8:1::bad\n",
	"deny.always.feed":  "0.0.0.0 feed.test\n198.18.0.1\n",
	lab.AllowAlways:     "always.test\n198.18.0.2\n",
	lab.PortCap:         "80\n443\n8000-8100\n",
	"leasable.cidrs":    "10.200.0.0/16\n",
	"drop.established":  "false\n",
	"log_skip.always":   "*.quiet.test\n",
	"config.fleet.json": configDocument(lab.DefaultDeny(lab.Allow(lab.Other))),
}

func configDocument(policy string) string {
	return `{"name":"Team","description":"builds","config":{"sandbox_type":"docker","network_policy":` + policy + `}}`
}

// pod is a lab that notes the names which its daemon shows.
type pod struct {
	*lab.Lab
	t *testing.T

	stored  string // the folder that holds POLICY_DIR, POLICY_FILE and snapshots
	boxes   map[string]*lab.Sandbox
	headers []string // of every request to the API
	alerts  chan string
	names   map[string]bool
}

func newPod(t *testing.T, options ...lab.Option) *pod {
	t.Helper()
	l := lab.New(t, options...)
	p := &pod{
		Lab: l, t: t, stored: filepath.Join(l.Dir, "stored"),
		boxes: map[string]*lab.Sandbox{}, alerts: make(chan string, 1), names: map[string]bool{},
	}
	must(t, os.Mkdir(p.stored, 0o700))
	l.World.Zone.AddTTL("edge.cdn.test", 300, lab.Web)
	l.World.Zone.Set("a.test", "a.test. 300 CNAME edge.cdn.test.")
	l.World.Zone.AddTTL("b.test", 300, lab.Web2)
	l.World.Zone.AddTTL("always.test", 300, "198.18.0.3")
	l.World.Zone.AddTTL("internal.test", 300, "10.200.0.1")
	l.World.Zone.Add("bad.test", lab.Other)
	l.World.Zone.Add("feed.test", lab.Other)
	l.World.Mux.HandleFunc(webhookPath, func(_ http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body) // a torn body fails as JSON
		select {
		case p.alerts <- string(body):
		default:
		}
	})
	l.ConfigMap.Publish(operatorRules)
	l.Egress.Capabilities = lab.NetAdminOnly
	l.Egress.StateDir = filepath.Join(p.stored, "state")
	maps.Copy(l.Egress.Settings, lab.Settings{
		"POLICY_DIR": l.Egress.StateDir, "METRICS_ADDR": ":18081", "DENY_WEBHOOK": "http://198.18.0.9" + webhookPath,
		"BLOCK_DOH_443": "true", "DOH_BLOCKLIST": "198.18.0.4,2001:db8:1::4",
	})
	return p
}

func (p *pod) note(format string, args ...any) { p.names[fmt.Sprintf(format, args...)] = true }

// noteFields notes the path and the type of every field in a stream of JSON values.
func (p *pod) noteFields(source, text string) {
	p.t.Helper()
	for decoder := json.NewDecoder(strings.NewReader(text)); decoder.More(); {
		var value any
		if err := decoder.Decode(&value); err != nil {
			p.t.Fatalf("%s: %v in %s", source, err, text)
		}
		p.noteValue(source+": ", value)
	}
}

func (p *pod) noteValue(path string, value any) {
	switch value := value.(type) {
	case map[string]any:
		for field, inner := range value {
			p.noteValue(path+"."+field, inner)
		}
	case []any:
		for _, item := range value {
			p.noteValue(path+"[]", item)
		}
	case float64:
		p.note("%s number", path)
	case string, bool:
		p.note("%s %T", path, value)
	}
}

func (p *pod) noteReply(request string, reply lab.Reply) lab.Reply {
	p.t.Helper()
	must(p.t, reply.Err)
	source := fmt.Sprint(request, " ", reply.Status)
	p.note("%s", source)
	if strings.HasPrefix(reply.Header.Get("Content-Type"), "application/json") {
		p.noteFields(source, reply.Body)
	}
	return reply
}

// call sends a request to the API, and notes the reply's status and fields.
func (p *pod) call(method, path string, body any) lab.Reply {
	p.t.Helper()
	return p.noteReply(method+" "+path, p.API.Call(method, path, body, p.headers...))
}

func (p *pod) get(path string) lab.Reply {
	p.t.Helper()
	return p.call(http.MethodGet, path, nil)
}

// command runs egress in the pod, and notes the exit status and the fields of what --json prints.
func (p *pod) command(line string, unnoted ...string) {
	p.t.Helper()
	result := p.Pod.Run("egress", append(strings.Fields(line), unnoted...)...)
	p.note("egress %s: exit status %d", line, result.Status)
	if strings.Contains(line, "--json") {
		p.noteFields("egress "+line, result.Stdout)
	}
}

// inspect uses the routes and commands that both profiles have. The subject has
// looked up an allowed and a denied name, and has had a packet dropped.
func (p *pod) inspect(subject string, flags ...string) {
	p.t.Helper()
	p.Eventually("the dropped packet is an event", func() bool {
		return strings.Contains(p.API.Call(http.MethodGet, "/_egress/v1/events", nil, p.headers...).Body, `"packet"`)
	})
	for _, route := range []string{
		"subjects", "subjects/" + subject, "subjects/nobody", "suggest?subject=" + subject,
		"explain?subject=" + subject + "&target=a.test:443&protocol=tcp", "explain?subject=" + subject + "&target=bad.test",
		"events", "events?subject=" + subject + "&denied=true&after=0&tail=100",
	} {
		p.get("/_egress/v1/" + route)
	}
	for _, line := range []string{
		"subjects", "subjects " + subject, "explain " + subject + " a.test", "explain " + subject + " bad.test",
		"events --subject " + subject, "suggest " + subject, "quarantine " + subject, "release " + subject,
	} {
		p.command(line+" --json", flags...)
	}
	p.call(http.MethodPut, "/_egress/v1/subjects/"+subject+"/quarantine", nil)
	p.call(http.MethodDelete, "/_egress/v1/subjects/"+subject+"/quarantine", nil)
	p.get("/healthz")
	for _, path := range []string{"/healthz", "/readyz", "/metrics"} {
		p.noteReply("GET "+path+" on METRICS_ADDR", p.Metrics.Get(path))
	}
	for _, event := range []string{`"egress.outbound"`, `"egress.denied"`} {
		p.noteFields("log of "+event, p.Egress.WaitLog(event, `"lookup"`))
	}
	select {
	case alert := <-p.alerts:
		p.noteFields("webhook", alert)
	case <-time.After(lab.Patience):
		p.t.Fatal("the webhook got no alert")
	}
}

// checkOperatorRules expects operatorRules to be enforced on a host whose policy allows everything.
func checkOperatorRules(host *lab.Host) {
	host.Passes(lab.Other, 8080)
	host.Dropped(lab.Other, 8443)
	host.Dropped(lab.Cluster, 8080)
	host.Dropped("198.18.0.1", 8080)
	host.Resolves("b.test", lab.Web2)
	host.NXDomain("bad.test")
	host.NXDomain("feed.test")
}

func (p *pod) sortedNames() []string { return slices.Sorted(maps.Keys(p.names)) }
