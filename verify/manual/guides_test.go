package manual

import (
	"os"
	"path/filepath"
	"strings"

	"sigs.k8s.io/yaml"

	"fastlet-egress/verify/lab"
)

// section runs the sh blocks under a heading and replays its console blocks, in order. It returns what the sh blocks printed.
func (r *reader) section(heading string) (printed string) {
	r.t.Helper()
	found := false
	for _, b := range r.blocks {
		switch {
		case b.heading != heading:
			continue
		case b.language == "sh":
			printed += r.run(b.text)
		case b.language == "console":
			command, output, _ := strings.Cut(b.text, "\n")
			r.shows(strings.TrimPrefix(command, "$ "), output)
		}
		found = true
		r.publishApplied()
	}
	if !found {
		r.t.Fatalf("%s has no block under %q", r.path, heading)
	}
	return printed
}

// publishApplied plays the kubelet for a manifest that the stand-in for "kubectl apply" has left.
func (r *reader) publishApplied() {
	r.t.Helper()
	applied := filepath.Join(r.folder(), "applied.yaml")
	manifest, err := os.ReadFile(applied)
	if os.IsNotExist(err) {
		return
	}
	must(r.t, os.Remove(applied))
	r.ConfigMap.Apply(r.dataOf(manifest))
}

func (r *reader) dataOf(manifest []byte) lab.Rules {
	r.t.Helper()
	var configMap struct{ Data lab.Rules }
	must(r.t, yaml.Unmarshal(manifest, &configMap))
	return configMap.Data
}

func (r *reader) wantIn(printed string, texts ...string) {
	r.t.Helper()
	for _, text := range texts {
		if !strings.Contains(printed, text) {
			r.t.Errorf("%s: no %q in:\n%s", r.path, text, printed)
		}
	}
}

func followAgentGuide(r *reader) {
	r.Intercept()
	r.World.Zone.Add("pypi.example", lab.Web)
	r.World.Zone.Add("git.example", lab.Web2)
	r.World.Zone.Add("npm.example", lab.Other)
	r.Egress.Start()
	box := r.Sandbox("agent").Activate(lab.DefaultDeny())
	r.env = append(r.env, "API_TOKEN=s3cret", "SANDBOX_UID="+box.UID, "RUN_IN_SANDBOX="+box.Prefix())

	r.section("Learn")
	neighbour := r.Sandbox("neighbour").Activate(lab.DefaultAllow())
	neighbour.Passes(lab.Web, 8080)
	neighbour.Passes(lab.Other, 8080)
	r.section("Tighten")
	box.Dropped(lab.Web, 8080)
	r.section("Give it a token")
	if got := r.World.LastHeader("git.example").Get("Authorization"); got != "Bearer s3cret" {
		r.t.Errorf("the origin got the authorization %q", got)
	}
	r.wantIn(r.section("Debug a block"), "npm.example A")
	box.Dropped(lab.Other, 8080)
}

func followRolloutGuide(r *reader) {
	base := readFile(r.t, "manifests/base/configmap.yaml")
	r.write("rules.yaml", base)
	r.ConfigMap.Publish(r.dataOf([]byte(base)))
	r.World.Zone.Add("paste.example", lab.Other)
	r.Egress.Start()
	box := r.Sandbox("web-1").Activate(lab.DefaultAllow())
	paste := func() { box.Get("https://paste.example/").OK() }
	paste()
	r.Sandbox("web-2").Activate(lab.DefaultAllow()).Get("https://pypi.org/").OK()

	r.section("Check")
	r.section("Preview")
	r.section("Audit")
	paste()
	r.wantIn(r.run(r.lastExample("Audit")), "audit.deny.always.paste:1")
	r.section("Enforce")
	box.NXDomain("paste.example")
	verified := r.section("Verify")
	r.wantIn(verified, "by deny.always.paste:1", "paste.example A")
	if digest := captures(`digest (\w{8})`, verified); len(digest) == 0 || strings.Count(verified, digest[0]) < 2 {
		r.t.Errorf("check and status do not show the same digest:\n%s", verified)
	}
	r.section("Undo")
	paste()
}

func (r *reader) lastExample(heading string) (text string) {
	for _, b := range r.blocks {
		if b.heading == heading {
			text = b.text
		}
	}
	return text
}

func followChangingPolicies(r *reader) {
	r.World.Zone.Add("pypi.example", lab.Web)
	r.Egress.Start()
	box := r.Sandbox("web-1").Activate(lab.DefaultAllow())
	box.Resolves("pypi.example", lab.Web)
	box.Passes(lab.Web, 443)
	box.Passes(lab.Other, 443)
	r.section("suggest")
	r.run("egress suggest web-1 | egress policy set web-1 -")
	r.section("policy")
}
