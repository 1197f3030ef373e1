//go:build kube

package kube_test

import (
	"encoding/json"
	"fmt"
	"os/exec"
	"strings"
	"testing"

	"sigs.k8s.io/yaml"
)

func promtool(t *testing.T, dir string, args ...string) {
	t.Helper()
	cmd := exec.Command("promtool", args...)
	cmd.Dir = dir
	if out, err := cmd.CombinedOutput(); err != nil {
		t.Errorf("promtool %s: %v\n%s", strings.Join(args, " "), err, out)
	}
}

func TestAlertsFireOnFaultsOnly(t *testing.T) {
	t.Parallel()
	var manifest struct{ Spec json.RawMessage }
	alerts, cases := readFile(t, inRepository(t, "manifests/monitoring/alerts.yaml")), readFile(t, "testdata/alerts.yaml")
	must(t, yaml.Unmarshal([]byte(alerts), &manifest))
	dir := t.TempDir()
	promtool(t, dir, "check", "rules", writeFile(t, dir, "rules.yaml", string(manifest.Spec)))
	promtool(t, dir, "test", "rules", writeFile(t, dir, "cases.yaml", cases))
	if shipped, tested := strings.Count(alerts, "- alert:"), strings.Count(cases, "alertname="); shipped != tested {
		t.Errorf("%d alerts, of which %d are tested", shipped, tested)
	}
}

func TestDashboardQueriesParse(t *testing.T) {
	t.Parallel()
	var dashboard struct {
		Panels []struct {
			Title   string
			Targets []struct{ Expr string }
		}
	}
	must(t, json.Unmarshal([]byte(readFile(t, inRepository(t, "manifests/monitoring/dashboard.json"))), &dashboard))
	rules := "groups:\n- name: dashboard\n  rules:\n"
	for i, panel := range dashboard.Panels {
		if len(panel.Targets) == 0 {
			t.Errorf("the panel %q has no query", panel.Title)
		}
		for j, target := range panel.Targets {
			rules += fmt.Sprintf("  - {record: panel_%d_%d, expr: %q}\n", i, j, strings.ReplaceAll(target.Expr, "$__rate_interval", "2m"))
		}
	}
	dir := t.TempDir()
	promtool(t, dir, "check", "rules", writeFile(t, dir, "rules.yaml", rules))
}
