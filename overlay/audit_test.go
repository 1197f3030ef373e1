package overlay

import (
	"testing"

	"fastlet-egress/internal/policy"
)

func TestAuditKeysChangeNothingThatIsEnforced(t *testing.T) {
	files := Files{KeyDeny: []byte("a.test\n"), KeyPortCap: []byte("80\n443\n")}
	plain, _ := Parse(files)
	files[KeyAuditDeny], files[KeyAuditDeny+".feed"] = []byte("a.test\nb.test\n"), []byte("0.0.0.0 c.test\nnot a line\n")
	files[KeyAuditPortCap], files[KeyFlowLog] = []byte("443\n"), []byte("true\n")
	r, report := Parse(files)
	if len(report.Errors) > 0 || !r.FlowLog || r.identity == plain.identity {
		t.Fatalf("flow.log is %t; %+v", r.FlowLog, report)
	}
	o := r.Overlay
	if o.Digest != plain.Overlay.Digest || o.LeaseDigest != plain.Overlay.LeaseDigest || o.Deny.Len() != 1 || !o.PortCap.Contains(80) {
		t.Errorf("the rules in force have changed: %+v", o)
	}
	if o.AuditDigest == "" || o.Audit.PortCap.Contains(80) || r.cost().Kernel != plain.cost().Kernel {
		t.Errorf("the audit overlay is %+v, and costs %v", o.Audit, r.cost())
	}
	rules := policy.Evaluator{Pod: &policy.Pod{}, Overlay: o, Policy: policy.DenyAll}
	for name, want := range map[policy.Name]string{"a.test": "", "b.test": "audit.deny.always:2", "c.test": "audit.deny.always.feed:1", "d.test": ""} {
		if got := rules.AuditLookup(name, nil); got != want {
			t.Errorf("%s: got %q, want %q", name, got, want)
		}
	}

	// A line that would refuse the revision once it is moved refuses it now.
	if _, report := Parse(Files{KeyAuditDeny: []byte("10.0.0.0/33\n")}); len(report.Errors) != 1 || report.Errors[0].File != KeyAuditDeny {
		t.Errorf("the report is %+v", report)
	}
}
