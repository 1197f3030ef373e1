package kube_test

import (
	"maps"
	"regexp"
	"slices"
	"strings"
	"testing"

	"fastlet-egress/verify/lab"
)

var (
	metricName = regexp.MustCompile(`\b(egress|process)_[a-z0-9_]+`)
	typeLine   = regexp.MustCompile(`(?m)^# TYPE (\S+) (\S+)$`)
	labelPair  = regexp.MustCompile(`(\w+)="([^"]*)"`)
	// A row of the manual: | `name{label,label}` | type | meaning |
	manualRow = regexp.MustCompile("(?m)^\\| `(egress_\\w+)(?:\\{(.*?)\\})?` \\| (\\w+) \\|")
)

// scrape returns the page of a daemon that has all its optional parts.
func scrape(t *testing.T) string {
	l := lab.New(t)
	l.Egress.Env = kubeletVariables
	l.Egress.Start() // stores rules for the next run, which finds no API server
	writeFile(t, l.Dir, "token", "unused")
	writeFile(t, l.Dir, "ca.crt", readFile(t, l.World.CA.File))
	l.Egress.Restart(lab.Settings{
		"RULES_CONFIGMAP": namespace + "/" + rulesName, "KUBE_TOKEN_DIR": l.Dir,
		"MODE": "dns+nft+proxy", "MITMPROXY_TRANSPARENT": "true", "DENY_WEBHOOK": "http://" + lab.Web + "/",
	})
	box := l.Sandbox("a").Activate(lab.DefaultDeny())
	l.Eventually("a drop is sampled", func() bool {
		return box.UDP(lab.Web, lab.UDPPort) == lab.Dropped && l.Metric("egress_blocked_samples_total") > 0
	})
	return l.Metrics.Get("/metrics").OK().Body
}

// labelsOf lists a metric's label names, comma-separated.
func labelsOf(page, metric string) string {
	names := map[string]bool{}
	for line := range strings.Lines(page) {
		if strings.HasPrefix(line, metric+"{") || strings.HasPrefix(line, metric+"_count{") {
			for _, pair := range labelPair.FindAllStringSubmatch(line, -1) {
				names[pair[1]] = true
			}
		}
	}
	return strings.Join(slices.Sorted(maps.Keys(names)), ",")
}

func TestMonitoringMatchesTheDaemon(t *testing.T) {
	t.Parallel()
	page, manual := scrape(t), readFile(t, inRepository(t, "docs/monitoring.md"))

	documented := map[string]string{}
	for _, row := range manualRow.FindAllStringSubmatch(manual, -1) {
		documented[row[1]] = row[3] + " {" + row[2] + "}"
	}
	for _, line := range typeLine.FindAllStringSubmatch(page, -1) {
		name, shape := line[1], line[2]+" {"+labelsOf(page, line[1])+"}"
		if strings.HasPrefix(name, "egress_") && documented[name] != shape {
			t.Errorf("%s is a %s, but docs/monitoring.md has %q", name, shape, documented[name])
		}
		delete(documented, name)
	}
	for name := range documented {
		t.Errorf("docs/monitoring.md has %s, which the daemon lacks", name)
	}

	alerts := readFile(t, inRepository(t, "manifests/monitoring/alerts.yaml"))
	used := metricName.FindAllString(alerts+readFile(t, inRepository(t, "manifests/monitoring/dashboard.json")), -1)
	for _, name := range used {
		if !strings.Contains(page, "\n"+name+" ") && !strings.Contains(page, "\n"+name+"{") {
			t.Errorf("the alerts or the dashboard use %s, which the daemon lacks", name)
		}
	}
	names := regexp.MustCompile(`- alert: (\w+)`).FindAllStringSubmatch(alerts, -1)
	for _, alert := range names {
		if !strings.Contains(manual, "| `"+alert[1]+"` |") {
			t.Errorf("docs/monitoring.md lacks the alert %s", alert[1])
		}
	}
	if len(used) == 0 || len(names) != strings.Count(manual, "| `Egress") {
		t.Errorf("%d alerts use %d metrics, and the manual has other alerts", len(names), len(used))
	}
}
