package main

import (
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"fastlet-egress/verify/lab"
)

// These tests are about the script, which runs the binary many times. The other packages look for races.
func TestMain(m *testing.M) { lab.MainWithoutRace(m) }

func TestBaselineHolds(t *testing.T) {
	t.Parallel()
	lab.EachLayout(t, func(t *testing.T, l *lab.Lab) {
		result := runScript(t, l, startPod(l, l.Baseline())...)
		if result.Status != 0 || !strings.Contains(result.Stdout, "17 of 17 checks hold") {
			t.Error(result)
		}
	})
}

func TestScriptChecksTheRulesThatThePodWasGiven(t *testing.T) {
	t.Parallel()
	l := lab.New(t)
	args := startPod(l, lab.Rules{lab.DenyAlways: "10.96.0.0/17\n", lab.AllowAlways: "example.com\n", lab.PortCap: "1-22\n20\n443\n445\n"})
	result := runScript(t, l, args...)
	if result.Status != 0 || !strings.Contains(result.Stdout, "note  the rules do not deny the metadata address") {
		t.Error(result)
	}

	// Without allow.always and a port cap, those two have no targets either.
	l.ConfigMap.Apply(lab.Rules{lab.DenyAlways: "10.0.0.0/8\n"})
	for _, option := range []string{"--allowed-host", "--capped"} {
		at := slices.Index(args, option)
		args = slices.Delete(args, at, at+2)
	}
	if result := runScript(t, l, args...); result.Status != 0 || !strings.Contains(result.Stdout, "10 of 10 checks hold") {
		t.Error(result)
	}
}

func TestScriptAcceptsRefusalsThatTheRulesAskFor(t *testing.T) {
	t.Parallel()
	l := lab.New(t)
	rules := l.Baseline()
	rules["deny.action"], rules["keep.leases"] = "reject\n", "true\n"
	if result := runScript(t, l, startPod(l, rules)...); result.Status != 0 || !strings.Contains(result.Stdout, "19 of 19 checks hold") {
		t.Error(result)
	}
}

// The stand-in for nft has 16 MiB, in place of what a container has left beside the daemon.
// To list the feed, or only the chain that uses it, nft would need several times that.
func TestScriptNeedsLittleMemoryInThePod(t *testing.T) {
	t.Parallel()
	var feed strings.Builder
	for i := range 60_000 {
		if i%4 == 0 {
			fmt.Fprintf(&feed, "11.%d.%d.0/24\n", i>>8, i&255)
		}
		fmt.Fprintf(&feed, "12.%d.%d.7\n", i>>8, i&255)
	}
	l := lab.New(t)
	rules := l.Baseline()
	rules["deny.always.feed"] = feed.String()
	args := startPod(l, rules)

	nft, err := exec.LookPath("nft")
	if err != nil {
		t.Fatal(err)
	}
	bin := t.TempDir()
	if err := lab.WriteExecutable(bin+"/nft", fmt.Sprintf("#!/bin/sh\nulimit -d 16384 && exec %s \"$@\"\n", nft)); err != nil {
		t.Fatal(err)
	}
	args = append(args, "--egress-exec", l.Pod.Prefix()+` env PATH="`+bin+`:$PATH"`)
	if result := runScript(t, l, args...); result.Status != 0 || !strings.Contains(result.Stdout, "ok    kernel: denies the 75003 IPv4 entries") {
		t.Error(result)
	}

	l.Egress.Stop()
	rules["deny.always.feed"] += "12.0.0.8\n11.0.1.0/24\n"
	l.ConfigMap.Publish(rules)
	result := runScript(t, l, append(args, "--deny-exec", "false", "--allow-exec", "false")...)
	if !strings.Contains(result.Stdout, "not denied: 11.0.1.0/24\n        not denied: 12.0.0.8\nFAIL") {
		t.Error(result)
	}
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
	publishUnseen := func(key, text string) func(*testing.T, *lab.Lab) {
		return func(_ *testing.T, l *lab.Lab) {
			l.Egress.Stop()
			rules := l.Baseline()
			rules[key] = text
			l.ConfigMap.Publish(rules)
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
			failed: []string{"default allow: capped"},
			held:   []string{"default allow: internal"},
		},
		"cluster not denied": {
			rules:  lab.Rules{lab.DenyAlways: "172.30.0.0/24\n169.254.169.254\n"},
			failed: []string{"default allow: internal"},
			held:   []string{"default allow: capped"},
		},
		"narrower port cap not loaded": {
			damage: publishUnseen(lab.PortCap, "443\n"),
			failed: []string{"loaded", "kernel: the port cap", "kernel: dispatch"},
			held:   []string{"kernel: denies", "default allow: capped"},
		},
		"denied range not loaded": {
			damage: publishUnseen(lab.DenyAlways, "10.0.0.0/7\n"),
			failed: []string{"loaded", "kernel: denies", "kernel: the default-deny", "kernel: the default-allow"},
			held:   []string{"kernel: dispatch", "default allow: internal"},
		},
		"denied name not loaded": {
			damage: publishUnseen("deny.always.feed", "bad.test\n"),
			failed: []string{"loaded"},
			held:   []string{"mounted: deny.always.feed", "kernel: denies"},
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
