package operate

import (
	"encoding/json"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"fastlet-egress/verify/lab"
)

func TestEventsSayWhy(t *testing.T) {
	op := newOperator(t)
	op.Egress.Start(lab.Settings{"MODE": modeProxy})
	box := op.Sandbox("a").Activate(lab.DefaultDeny(lab.Allow("db.test"), lab.Allow("web.test")))
	stranger := op.Sandbox("unbound")

	box.Get("https://web.test/").OK()
	box.NXDomain("other.test")
	box.Resolves("db.test", lab.Cluster)
	box.Refused(lab.Other, 443)
	stranger.NXDomain("web.test")
	op.soonSays("events",
		"a lookup allowed egress[1] web.test A "+lab.Web,
		"a connection allowed egress[1] "+lab.Web+":443 tcp web.test",
		"a lookup denied default other.test A",
		"a connection denied default "+lab.Other+":443 tcp",
		"("+stranger.IP+") lookup denied inactive web.test A")
	if denials := op.says("events --denied --subject a", 0, "other.test"); has(denials, "allowed") || has(denials, stranger.IP) {
		t.Errorf("the filters let through: %v", denials)
	}
	op.says("subjects a", 0, "Proxied 2, 1 denied")
	op.Egress.WaitLog(`"opensandbox.event":"egress.outbound"`, `"target.host":"db.test"`, `"target.ips":["`+lab.Cluster+`"]`)

	box = box.Reset("a").Activate(lab.DefaultDeny())
	if after := op.says("events --subject a", 0); has(after, "lookup") {
		t.Errorf("a new tenant inherited events: %v", after)
	}
	op.suggests(box.UID)
}

func TestDroppedPacketsShowTheirRuleAndName(t *testing.T) {
	t.Parallel()
	for _, mode := range []string{modeNFT, modeProxy} {
		t.Run(mode, func(t *testing.T) {
			op := newOperator(t)
			op.ConfigMap.Publish(lab.Rules{lab.DenyAlways: "# the cluster\n10.96.0.0/12\n", lab.PortCap: "80\n443\n"})
			op.Egress.Start(lab.Settings{"MODE": mode})
			op.Eventually("the sampler reads", func() bool { return op.Metric("egress_drop_telemetry_sampler_up") == 1 })
			box := op.Sandbox("a").Activate(lab.DefaultDeny(lab.Allow("db.test"), lab.Allow("web.test"), lab.Deny(lab.Web2)))
			box.Get("https://web.test/").OK()
			box.Resolves("db.test", lab.Cluster)
			box.Dropped(lab.Cluster, 443)
			box.Dropped(lab.Web, 25)
			box.Dropped(lab.Web2, 443)
			box.DroppedUDP(lab.Other, lab.UDPPort)
			op.soonSays("events --denied",
				"a packet denied deny.always:2 "+lab.Cluster+":443 tcp db.test",
				"a packet denied port_cap "+lab.Web+":25 tcp web.test",
				"a packet denied egress[2] "+lab.Web2+":443 tcp",
				"a packet denied default "+lab.Other+":4000 udp")
			if op.Metric("egress_blocked_samples_total", `reason="port_cap"`) == 0 {
				t.Error("the samples are not in the metrics")
			}
		})
	}
}

func TestDroppedPacketsOfAProxiedSidecar(t *testing.T) {
	op := newOperator(t, lab.IPv6(), lab.LateBridge())
	op.Egress.Start(lab.Settings{"PROFILE": "sidecar", "MODE": modeProxy, "RULES": lab.DefaultAllow(lab.Deny("other.test"), lab.Deny("", 25))})
	for _, address := range []string{lab.Web, lab.Web6} {
		op.Pod.Passes(address, 8080)
		op.Pod.Dropped(address, 25)
		op.soonSays("events", "pod packet denied egress[1] "+lab.HostPort(address, 25)+" tcp")
	}
}

func TestFollow(t *testing.T) {
	op := newOperator(t)
	op.Egress.Start()
	box := op.Sandbox("a").Activate(lab.DefaultDeny())
	box.NXDomain("before.test")

	out, err := os.Create(filepath.Join(op.Dir, "follow"))
	if err != nil {
		t.Fatal(err)
	}
	defer out.Close()
	follow := exec.Command(lab.Binary, "events", "--follow", "--json")
	follow.Stdout = out
	if err := op.Pod.Start(follow); err != nil {
		t.Fatal(err)
	}
	defer func() {
		_ = follow.Process.Signal(os.Interrupt) // Wait tells if it has gone
		if err := follow.Wait(); err != nil {
			t.Errorf("an interrupted follow: %v", err)
		}
	}()
	showsOnce := func(names ...string) {
		op.Eventually("follow shows "+strings.Join(names, ", "), func() bool {
			text, _ := os.ReadFile(out.Name())
			var shown []string
			for line := range strings.Lines(string(text)) {
				var event struct{ Name string }
				if json.Unmarshal([]byte(line), &event) == nil && event.Name != "" {
					shown = append(shown, event.Name)
				}
			}
			return strings.Join(shown, " ") == strings.Join(names, " ")
		})
	}
	showsOnce("before.test")
	box.NXDomain("during.test")
	showsOnce("before.test", "during.test")
	op.Egress.Kill()
	op.Egress.Start()
	box.NXDomain("after.test")
	showsOnce("before.test", "during.test", "after.test")
}

const hookPort = 9099

// hook receives the webhook in the World, and returns how to wait for the next body.
func (op operator) hook() (next func() map[string]string) {
	bodies := make(chan map[string]string, 16)
	server := &http.Server{Handler: http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		var body map[string]string
		_ = json.NewDecoder(r.Body).Decode(&body) // the test sees an empty one
		bodies <- body
	})}
	listener := op.World.Listen(lab.HostPort(lab.Web2, hookPort))
	go func() { _ = server.Serve(listener) }() // ends with the test
	op.t.Cleanup(func() { server.Close() })
	op.Egress.Settings["DENY_WEBHOOK"] = "http://" + lab.HostPort(lab.Web2, hookPort) + "/denied"
	return func() map[string]string {
		select {
		case body := <-bodies:
			return body
		case <-time.After(lab.Patience):
			return nil
		}
	}
}

func TestQuarantineAndAlerts(t *testing.T) {
	op := newOperator(t)
	alert := op.hook()
	op.Egress.Start()
	box := op.Sandbox("a").Activate(lab.DefaultAllow(lab.Deny("other.test")))
	flow := box.Open("tcp", lab.Web, 443)

	op.says("quarantine "+box.IP, 0, "a is quarantined")
	flow.Ended()
	box.NXDomain("web.test")
	op.says("explain a web.test", 1, "by quarantined", "egress release a")
	op.says("events --subject a", 0, "a lookup denied inactive web.test")
	op.says("release a --json", 0, `"state": "active"`)
	box.Passes(lab.Web, 443)

	box.NXDomain("other.test")
	if got := alert(); got["hostname"] != "other.test" || got["subject"] != "a" || got["sandboxId"] != "a" || got["rule"] != "egress[0]" {
		t.Errorf("the first alert is %v", got)
	}
}
