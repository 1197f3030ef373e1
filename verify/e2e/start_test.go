package e2e

import (
	"encoding/json"
	"maps"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"fastlet-egress/verify/lab"
)

func wantFatal(t *testing.T, l *lab.Lab, settings lab.Settings, texts ...string) {
	t.Helper()
	before := maps.Clone(l.Egress.Settings)
	if l.Egress.Launch(settings); l.Egress.Wait() <= 0 {
		t.Errorf("%v is not fatal", settings)
	}
	l.Egress.Settings = before
	wantText(t, l.Egress.Log(), texts...)
}

func TestStartsThatMustTouchNothing(t *testing.T) {
	t.Parallel()
	l := lab.New(t)
	wantFatal(t, l, lab.Settings{"PROFILE": lab.Unset, "MODE": lab.Unset}, "PROFILE")
	wantFatal(t, l, lab.Settings{"PROFILE": "fast_sandbox"}, "PROFILE")
	l.Egress.Capabilities = lab.NoCapabilities
	wantFatal(t, l, nil, "NET_ADMIN")
	wantNoText(t, l.Nft("list", "tables"), "opensandbox")
}

func TestInvalidSettingsLeaveTheClosedTable(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.LateBridge())
	putFile(t, filepath.Join(l.Dir, "file"), "")
	l.Pod.Listen(":5758")
	for i, setting := range []string{
		"MODE=nft+dsn", "HTTP_ADDR=nonsense", "HTTP_ADDR=127.0.0.1:5758", "METRICS_ADDR=:5758", "POLICY_DIR=" + l.Dir + "/file/state",
		"DNS_UPSTREAM=dns.test", "DNS_UPSTREAM_TIMEOUT=121", "DOH_BLOCKLIST=192.0.2.0/33", "BLOCK_DOH_443=ture", "LEASE_GRACE=-1s",
		"POD_PORTS=18081", "SLOT_INTERFACE=a-name-that-is-too-long", "MAX_FLOWS=0", "DROP_LOG_RATE=fast", "LOG_LEVEL=loud",
		"UPSTREAM_PROXY=proxy.test:3128", "MITMPROXY_SCRIPT=/addon.py", "ACTIONS_API_VERSION=sandbox.fast.io/actions/v2",
	} {
		if i > 0 {
			l.Nft("delete table inet " + lab.Table)
		}
		name, value, _ := strings.Cut(setting, "=")
		wantFatal(t, l, lab.Settings{name: value}, "OPENSANDBOX_EGRESS_"+name)
		wantText(t, l.Nft("list", "chain", "inet", lab.Table, "forward"), "policy drop")
	}
	box := l.Sandbox("a")
	wantDrop(t, append(bothTo(box, lab.Web), tcpTo(box, lab.Gateway, 5758))...)

	// Nor does a failed start harm the subjects that are there.
	l.Egress.Start()
	flows := openFlows(l, box.Activate(lab.DefaultAllow()), lab.Web)
	second := exec.Command(lab.Binary, "--profile=fast-sandbox", "--dns-upstream="+lab.Resolver1, "--policy-dir="+l.Egress.StateDir, "--rules-dir="+l.ConfigMap.Dir)
	noError(t, l.Pod.Start(second))
	if second.Wait() == nil {
		t.Error("a second process ran beside the first")
	}
	l.Egress.Stop()
	wantFatal(t, l, lab.Settings{"LEASE_GRACE": "soon"}, "LEASE_GRACE")
	wantOpen(t, l, flows)
	box.Passes(lab.Other, 443)
}

func TestStartsInOpenSandboxsStockPool(t *testing.T) {
	t.Parallel()
	l := started(t, lab.Settings{
		"MODE": "dns", "MITMPROXY_TRANSPARENT": "true", "VAULT_DIR": filepath.Join(t.TempDir(), "vault"), "MITM_CA_SEED_DIR": "/var/egress/mitm-ca-seed",
		"SANDBOX_ID": "pool-1", "METRICS_EXTRA_ATTRS": "team=a",
	})
	box := l.Sandbox("a").Activate(lab.DefaultDeny(lab.Allow(lab.Web)))
	box.Passes(lab.Web, 443)
	box.Dropped(lab.Other, 443)
	if lines := l.Egress.LogLines(`"warn"`, "MODE=dns"); len(lines) != 1 {
		t.Errorf("want one warning about the mode, got %q", lines)
	}
	for _, line := range l.Egress.LogLines() {
		var fields map[string]any
		if err := json.Unmarshal([]byte(line), &fields); err != nil || fields["sandbox_id"] != "pool-1" || fields["team"] != "a" {
			t.Errorf("want JSON with the attributes, got %s", line)
		}
	}
	if l.Metric("egress_subjects", `sandbox_id="pool-1"`, `team="a"`) != 1 {
		t.Error("the metrics lack the attributes")
	}
}
