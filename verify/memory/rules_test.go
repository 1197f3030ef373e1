//go:build memory

package memory

import (
	"bytes"
	"compress/gzip"
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	"fastlet-egress/verify/lab"
)

const feedKey = "deny.always.feed"

// feed writes count lines, and then one that denies lab.Other. No packet is sent to any other entry.
func feed(count int, line func(n int) string) string {
	var text strings.Builder
	for n := range count {
		text.WriteString(line(n))
		text.WriteByte('\n')
	}
	return text.String() + lab.Other + "\n"
}

// The entries of these feeds do not touch, so that none can be merged.
func address(n int) string { return fmt.Sprintf("11.%d.%d.%d", n>>15, n>>7&255, n&127*2) }
func network(n int) string { return fmt.Sprintf("%d.%d.%d.0/24", 11+n>>15, n>>7&255, n&127*2) }
func name(n int) string    { return fmt.Sprintf("||host%d.tracker%d.example^", n, n%1000) }

func withFeed(text string) lab.Rules {
	rules := baseRules()
	rules[feedKey] = text
	return rules
}

// publish reports whether the daemon took a revision, or else refused it for want of memory.
func (p *pod) publish(rules lab.Rules) bool {
	p.t.Helper()
	loaded := func() int { return len(p.Egress.LogLines(lab.RulesLoaded)) }
	refused := func() int { return len(p.Egress.LogLines(lab.RulesRefused, "memory")) }
	p.Egress.WaitLog(lab.RulesLoaded) // the line of the start must not pass for this revision's
	loadedBefore, refusedBefore := loaded(), refused()
	p.ConfigMap.Publish(rules)
	p.Eventually("the revision is loaded or refused", func() bool {
		return !p.Egress.Running() || loaded() > loadedBefore || refused() > refusedBefore
	})
	if !p.Egress.Running() {
		p.t.Fatalf("egress has exited")
	}
	return loaded() > loadedBefore
}

func TestEditsBesideALargeFeed(t *testing.T) {
	skipIfShort(t)
	t.Parallel()
	rules := withFeed(feed(300_000, address))
	p := newPod(t, lab.Limits{Memory: memoryLimit})
	p.ConfigMap.Publish(rules)
	p.start()
	open := p.activate(p.Sandbox("open"), lab.DefaultAllow())

	for _, denied := range []string{lab.Web2, "203.0.113.12"} {
		open.Passes(denied, 443)
		rules[lab.DenyAlways] += denied + "\n"
		if !p.publish(rules) {
			t.Fatal("a one-line edit was refused")
		}
		open.Dropped(denied, 443)
	}
	rules[feedKey] += "203.0.113.13\n"
	t.Logf("a new version of the feed fits: %t", p.publish(rules))
	p.repair()
	p.checkSurvives()
	open.Dropped(lab.Other, 443)
	open.Dropped(lab.Web2, 443)
}

// Each revision is within the limits of the rule files. If one does not fit, the
// daemon keeps the last rules, also when it next starts with that revision mounted.
func TestRevisionsAtTheLimits(t *testing.T) {
	skipIfShort(t)
	t.Parallel()
	const entries = 1_400_000
	for title, rules := range map[string]func() lab.Rules{
		"addresses": func() lab.Rules { return withFeed(feed(entries, address)) },
		"networks":  func() lab.Rules { return withFeed(feed(entries/3, network)) },
		"names":     func() lab.Rules { return withFeed(feed(entries, name)) },
		"comments": func() lab.Rules {
			comments := feed(1000, func(int) string { return strings.Repeat("#", 60_000) })
			rules := withFeed(comments)
			rules[feedKey+".gz"] = compress(comments)
			return rules
		},
		"configs": func() lab.Rules {
			rules := withFeed(lab.Other)
			for n := range 400 {
				rules[fmt.Sprintf("config.c%d.json", n)] = `{"config":{"network_policy":` + manyTargets(n) + `}}`
			}
			return rules
		},
	} {
		t.Run(title, func(t *testing.T) {
			t.Parallel()
			p := startPod(t)
			open := p.activate(p.Sandbox("open"), lab.DefaultAllow())
			open.Passes(lab.Other, 443)
			fits := p.publish(rules())
			t.Logf("it fits: %t", fits)
			p.checkSurvives()
			open.Dropped(lab.Cluster, 443)
			if fits {
				open.Dropped(lab.Other, 443)
			}
		})
	}
}

func compress(text string) string {
	var packed bytes.Buffer
	writer := gzip.NewWriter(&packed)
	_, _ = writer.Write([]byte(text)) // a buffer takes everything
	_ = writer.Close()
	return packed.String()
}

// Behind "kubectl exec", the script's commands count against the daemon's limit.
func TestTheVerifyScriptBesideALargeFeed(t *testing.T) {
	skipIfShort(t)
	t.Parallel()
	p := newPod(t, lab.Limits{Memory: memoryLimit})
	rules := p.Baseline()
	rules[feedKey] = feed(300_000, address)
	p.ConfigMap.Publish(rules)
	p.World.Zone.Add("example.com", lab.Web)
	p.start()
	root, err := lab.Root()
	must(t, err)
	result := p.World.Run(filepath.Join(root, "verify", "network-security-rules.sh"),
		"--egress-exec", p.container.Prefix(), "--egress-log", "cat "+p.Egress.LogFile, "--rules-dir", p.ConfigMap.Dir,
		"--deny-uid", "deny", "--deny-exec", p.activate(p.Sandbox("deny"), lab.DefaultDeny()).Prefix(),
		"--allow-uid", "allow", "--allow-exec", p.activate(p.Sandbox("allow"), lab.DefaultAllow()).Prefix(),
		"--allowed-host", "example.com", "--control-host", "control.test",
		"--internal", lab.Cluster, "--capped", lab.HostPort(lab.Web2, 8443), "--silence", "2",
	)
	if result.Status != 0 {
		t.Error(result)
	}
	p.checkServing()
}
