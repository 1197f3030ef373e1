package operate

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"fastlet-egress/subjects/api/inspect"
	"fastlet-egress/verify/lab"
)

func (op operator) status(exit int) (status inspect.Status) {
	op.t.Helper()
	if err := json.Unmarshal([]byte(op.says("status --json", exit).Stdout), &status); err != nil {
		op.t.Fatal(err)
	}
	return status
}

func (op operator) flows(flags string) (flows []inspect.Flow) {
	op.t.Helper()
	for line := range strings.Lines(op.says("flows --json "+flags, 0).Stdout) {
		var flow inspect.Flow
		if err := json.Unmarshal([]byte(line), &flow); err != nil {
			op.t.Fatal(err)
		}
		flows = append(flows, flow)
	}
	return flows
}

func TestStatusTellsWhatIsInForceAndWhatIsWrong(t *testing.T) {
	op := newOperator(t)
	op.Intercept()
	rules := lab.Rules{lab.DenyAlways: "10.0.0.0/8\n"}
	op.ConfigMap.Publish(rules)
	op.Egress.Start(lab.Settings{"MEMORY_LIMIT": "256Mi", "DISABLE_KERNEL_FEATURES": "numgen"})
	op.Sandbox("a").Activate(lab.DefaultAllow())
	op.Sandbox("b").Activate(lab.DefaultAllow())
	op.says("quarantine b", 0)
	op.says("status", 0, "fast-sandbox, mode dns+nft", "1 active, 0 denying, 1 quarantined", "numgen", "256.0 MiB", "CA expires", "ok:")
	first := op.status(0)
	if op.Metric("egress_overlay_info", "digest", first.Digest) != 1 {
		t.Errorf("the metrics have another digest than %s", first.Digest)
	}

	rules["config.team.json"], rules["audit.deny.always"], rules["flow.log"] = `{"config":{"network_policy":{"allow_out":["web.test"]}}}`, "web.test\n", "true\n"
	op.ConfigMap.Apply(rules)
	second := op.status(0)
	if second.Digest != first.Digest || second.ConfigsDigest == first.ConfigsDigest || second.AuditDigest == "" || !second.FlowLog {
		t.Errorf("from %+v to %+v", first.RulesRevision, second.RulesRevision)
	}

	op.ConfigMap.Refuse(lab.Rules{lab.DenyAlways: "10.0.0.0/33\n"})
	op.soonSays("status", "error: the published rules are not in force", "deny.always:1")
	if stale := op.status(1); stale.RulesRevision != second.RulesRevision || !strings.Contains(stale.ReloadError, "deny.always:1") {
		t.Errorf("after a refused edit: %+v", stale)
	}
	op.ConfigMap.Publish(rules)
	op.soonSays("status", "ok:")
}

func TestStatusNamesAMissingCA(t *testing.T) {
	op := newOperator(t)
	op.Egress.Start(lab.Settings{"MITMPROXY_TRANSPARENT": "true"})
	op.says("status", 1, "no HTTPS connection can be decrypted", "MITM_CA_SEED_DIR")
}

// twoPods is a kubectl for a pool in which the lab's pod has a neighbour that is down.
const twoPods = `#!/bin/sh
[ "$1" = get ] && exec echo '{"items": [{"metadata": {"name": "up"}}, {"metadata": {"name": "down"}}]}'
[ "$2" = down ] && { echo 'error: container not found' >&2; exit 1; }
while [ "$1" != -- ]; do shift; done
shift 2
exec "$EGRESS" "$@"
`

func TestHistoryOutlastsItsSandbox(t *testing.T) {
	op := newOperator(t)
	op.ConfigMap.Publish(lab.Rules{"audit.deny.always": "web.test\n" + lab.Other + "\n"})
	op.Egress.Start()
	job, quiet := op.Sandbox("job-1").Activate(lab.DefaultAllow()), op.Sandbox("quiet").Activate(lab.DefaultAllow())
	quiet.Resolves("other.test", lab.Other)
	job.Get("https://web.test/").OK()
	job.Open("tcp", lab.Other, 443)

	// No waiting: the routes read conntrack first.
	flows := op.flows("--subject job-1")
	if len(flows) != 2 || flows[0].Name != "web.test" || flows[0].Sent < flows[1].Sent || flows[1].Flows != 1 || flows[1].Received == 0 {
		t.Fatalf("want the two flows, the larger first: %+v", flows)
	}
	op.says("subjects job-1", 0, "Flows 2,")
	if hits := op.says("events --would-deny", 0, "job-1 lookup would-deny audit.deny.always:1 web.test A allowed by default",
		"job-1 flow would-deny audit.deny.always:2 "+lab.Other+":443 tcp"); has(hits, "lookup allowed") {
		t.Errorf("more than audit hits: %v", hits)
	}

	job.RemoveBinding().OK()
	op.says("subjects job-1", 2, "it left at")
	op.says("flows --subject jbo-1", 2, "did you mean job-1?")
	op.says("flows --subject job-1 --since 1h --to *.test:443", 0, "job-1 web.test "+lab.Web+" 443/tcp 1")
	op.says("events --subject job-1 --since 1d --to web.test", 0, "web.test A")
	for _, nothing := range []string{"--to " + lab.Other + ":80", "--since 2999-01-01T00:00:00Z", "--subject quiet --to web.test"} {
		op.says("flows "+nothing, 0, "No flows.")
		op.says("events "+nothing, 0, "No events.")
	}

	bin := t.TempDir()
	if err := lab.WriteExecutable(filepath.Join(bin, "kubectl"), twoPods); err != nil {
		t.Fatal(err)
	}
	result := op.Pod.Run("env", "PATH="+bin+":"+os.Getenv("PATH"), "EGRESS="+lab.Binary, "GORACE=atexit_sleep_ms=0",
		lab.Binary, "flows", "--pool", "p", "--subject", "job-1", "--to", lab.Other)
	if result.Status != 2 || !has(result, "up job-1 - "+lab.Other+" 443/tcp 1") || !has(result, "pod down: egress does not answer: error: container not found") {
		t.Errorf("in a pool: %v", result)
	}
}
