package manual

import (
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"time"

	"fastlet-egress/verify/lab"
)

func followAPI(r *reader) {
	r.Egress.Start()
	box := r.Sandbox("a")
	printed := r.runScripts()
	for _, want := range []string{r.example(r.t, "Changing a policy", "json"), `"state":"quarantined"`, `"state":"active"`} {
		if !strings.Contains(printed, want) {
			r.t.Errorf("no %s in:\n%s", want, printed)
		}
	}
	box.Resolves("pypi.org", lab.Web)
	box.Passes(lab.Web, 443)
}

// startWeb1 plays what the sandbox of the examples has done.
func (r *reader) startWeb1() *lab.Sandbox {
	r.World.Zone.Add("pypi.example", lab.Web, lab.Web2)
	r.World.Zone.Add("db.example", lab.Cluster)
	r.ConfigMap.Publish(lab.Rules{lab.DenyAlways: "# the cluster\n10.0.0.0/8\n", lab.PortCap: "443\n5432\n"})
	r.Egress.Start()
	r.Eventually("the sampler reads", func() bool { return r.Metric("egress_drop_telemetry_sampler_up") == 1 })
	box := r.Sandbox("web-1").Activate(lab.DefaultDeny(lab.Allow("pypi.example"), lab.Allow("db.example")))
	box.Resolves("pypi.example", lab.Web, lab.Web2)
	box.NXDomain("paste.example")
	box.Resolves("db.example", lab.Cluster)
	box.Dropped(lab.Cluster, 5432)
	return box
}

// receiveWebhook returns the bodies that the daemon will post.
func (r *reader) receiveWebhook() <-chan string {
	bodies := make(chan string, 16)
	server := &httptest.Server{Listener: r.Pod.Listen("127.0.0.1:0"), Config: &http.Server{
		Handler: http.HandlerFunc(func(_ http.ResponseWriter, request *http.Request) {
			body, _ := io.ReadAll(request.Body) // the test sees a short one
			bodies <- string(body)
		}),
	}}
	server.Start()
	r.t.Cleanup(server.Close)
	r.Egress.Settings["DENY_WEBHOOK"] = server.URL
	return bodies
}

func followCommands(r *reader) {
	alerts := r.receiveWebhook()
	box := r.startWeb1()
	r.runScripts()
	for _, heading := range []string{"status", "explain", "events", "subjects"} {
		r.replay(heading)
	}
	r.shows("egress subjects web-1", r.example(r.t, "subjects", "text"))

	select {
	case alert := <-alerts:
		shown := strings.ReplaceAll(readPage(r.t, "docs/monitoring.md").example(r.t, "The webhook", "json"), "UID", box.UID)
		wantSameJSON(r.t, alert, shown, "timestamp")
	case <-time.After(lab.Patience):
		r.t.Error("the webhook was not called")
	}
}

func followSidecar(r *reader) {
	const prefix = "OPENSANDBOX_EGRESS_"
	variables := r.run("set -a\n" + r.example(r.t, "The sidecar profile", "sh") + "env | grep ^" + prefix)
	for variable := range strings.Lines(variables) {
		name, value, _ := strings.Cut(strings.TrimSpace(variable), "=")
		r.Egress.Settings[strings.TrimPrefix(name, prefix)] = value
		r.env = append(r.env, name+"="+value)
	}
	r.env = append(r.env, "TOKEN="+r.Egress.Settings["TOKEN"])
	r.World.Zone.Add("api.github.com", lab.Web2)
	r.Egress.Start()

	r.Pod.Resolves("pypi.org", lab.Web)
	r.Pod.NXDomain("api.github.com")
	r.replay("The API")
	r.Pod.Resolves("api.github.com", lab.Web2)
	r.runScripts()
}

func followTenantConfigs(r *reader) {
	r.Egress.Start()
	r.runScripts()
	box := r.Sandbox("a").Activate(`{"sandbox_config_id": "team-a"}`)
	box.Passes(lab.Web, 443)
	box.Dropped(lab.Other, 443)
}
