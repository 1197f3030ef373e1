package main

import (
	"os"
	"slices"
	"strings"
	"testing"

	"fastlet-egress/verify/lab"
)

func TestMain(m *testing.M) { lab.Main(m) }

func TestBaselineHolds(t *testing.T) {
	t.Parallel()
	lab.EachLayout(t, func(t *testing.T, l *lab.Lab) {
		result := runScript(t, l, startPod(l, l.Baseline())...)
		if result.Status != 0 || !strings.Contains(result.Stdout, "14 of 14 checks hold") {
			t.Error(result)
		}
	})
}

func TestScriptNoticesBrokenEnforcement(t *testing.T) {
	t.Parallel()
	// The daemon repairs its table, so it has to be gone first. DNS goes with it.
	tamper := func(commands string) func(*testing.T, *lab.Lab) {
		return func(_ *testing.T, l *lab.Lab) {
			l.Egress.Stop()
			l.Nft(commands)
		}
	}
	const table = " inet " + lab.Table + " "
	tests := map[string]struct {
		rules  lab.Rules // in place of the baseline's keys
		damage func(*testing.T, *lab.Lab)
		args   []string
		failed []string
		held   []string
	}{
		"no port cap": {
			rules:  lab.Rules{lab.PortCap: ""},
			failed: []string{"parsed: reachable.ports.cap", "kernel: dispatch", "default allow: capped"},
			held:   []string{"default allow: internal"},
		},
		"wider port cap": {
			rules:  lab.Rules{lab.PortCap: "22\n53\n80\n443\n"},
			failed: []string{"kernel: dispatch"},
			held:   []string{"default allow: capped"},
		},
		"cluster not denied": {
			rules:  lab.Rules{lab.DenyAlways: "172.30.0.0/24\n169.254.169.254\n"},
			failed: []string{"kernel: the default-allow", "default allow: internal"},
			held:   []string{"default allow: capped"},
		},
		"metadata address not denied": {
			rules:  lab.Rules{lab.DenyAlways: "10.0.0.0/8\n172.30.0.0/24\n"},
			failed: []string{"kernel: the default-deny", "kernel: the default-allow"},
			held:   []string{"default allow: internal"},
		},
		"wrong name allowed": {
			rules:  lab.Rules{lab.AllowAlways: "control.test\n"},
			failed: []string{"default deny: example.com", "default deny: control.test"},
		},
		"not mounted": {
			damage: func(t *testing.T, l *lab.Lab) {
				l.Egress.Stop()
				if err := os.RemoveAll(l.ConfigMap.Dir); err != nil {
					t.Fatal(err)
				}
			},
			failed: []string{"mounted: deny.always", "mounted: allow.always", "mounted: reachable.ports.cap"},
		},
		"table deleted": {
			damage: tamper("delete table" + table),
			failed: []string{"kernel: dispatch", "kernel: the default-deny", "default allow: internal", "default allow: capped"},
		},
		"rules listed but bypassed": {
			damage: tamper("insert rule" + table + "dispatch accept"),
			failed: []string{"default allow: internal", "default allow: capped"},
			held:   []string{"kernel: dispatch", "kernel: the default-allow"},
		},
		"rejected, not dropped": {
			damage: tamper("insert rule" + table + "dispatch reject"),
			failed: []string{"default allow: internal", "default allow: capped"},
		},
		"sandbox out of reach": {
			args:   []string{"--deny-exec", "false", "--allow-exec", "false"},
			failed: []string{"default deny: control.test", "default allow: internal", "default allow: capped"},
		},
	}
	for name, test := range tests {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			l := lab.New(t)
			rules := l.Baseline()
			for key, text := range test.rules {
				rules[key] = text
			}
			args := slices.Concat(startPod(l, rules), test.args)
			if test.damage != nil {
				test.damage(t, l)
			}
			result := runScript(t, l, args...)
			if result.Status != 1 {
				t.Errorf("want exit status 1")
			}
			for verdict, checks := range map[string][]string{"FAIL  ": test.failed, "ok    ": test.held} {
				for _, check := range checks {
					if !strings.Contains(result.Stdout, verdict+check) {
						t.Errorf("no line starts with %q", verdict+check)
					}
				}
			}
			if t.Failed() {
				t.Log(result)
			}
		})
	}
}

func TestScriptUsage(t *testing.T) {
	t.Parallel()
	l := lab.New(t)
	for _, test := range []struct {
		args   []string
		status int
		says   string
	}{
		{[]string{"--help"}, 0, "--egress-exec PREFIX"},
		{[]string{"--pod", "a"}, 2, "unknown option --pod"},
		{[]string{"--internal"}, 2, "--internal needs a value"},
		{[]string{"--egress-exec", "env"}, 2, "--egress-log is required"},
		{[]string{"--namespace", "a"}, 2, "--namespace needs --pool"},
		{[]string{"--pool", "a", "--deny-uid", "b"}, 2, "--deny-uid does not go with --pool"},
		{[]string{"--pool", "a", "--internal", lab.Cluster}, 2, "--internal needs --sandbox-exec"},
		{[]string{"--pool", "a", "--sandbox-exec", "false"}, 2, "--control-host is required"},
		{[]string{"--pool", "a", "--kubectl", "false"}, 1, "cannot read the ConfigMap"},
	} {
		if got := runScript(t, l, test.args...); got.Status != test.status || !strings.Contains(got.String(), test.says) {
			t.Errorf("%q: %v", test.args, got)
		}
	}
}
