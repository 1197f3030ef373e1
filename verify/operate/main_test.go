// Package operate tests the operator's commands against the real daemon and kernel.
package operate

import (
	"encoding/json"
	"slices"
	"strings"
	"testing"

	"fastlet-egress/verify/lab"
)

func TestMain(m *testing.M) { lab.Main(m) }

const (
	modeNFT   = "dns+nft"
	modeProxy = "dns+nft+proxy"
)

// operator runs commands in the pod of a lab.
type operator struct {
	*lab.Lab
	t     *testing.T
	flags []string // of every command
}

func newOperator(t *testing.T, options ...lab.Option) operator {
	t.Parallel()
	l := lab.New(t, options...)
	l.World.Zone.Add("web.test", lab.Web, lab.Web6)
	l.World.Zone.Add("other.test", lab.Other)
	l.World.Zone.Add("db.test", lab.Cluster)
	return operator{Lab: l, t: t}
}

// egress runs a command. A binary with the race detector would otherwise sleep for a second as it exits.
func (op operator) egress(args ...string) lab.Result {
	op.t.Helper()
	return op.Pod.Run("env", slices.Concat([]string{"GORACE=atexit_sleep_ms=0", lab.Binary}, args, op.flags)...)
}

func has(result lab.Result, text string) bool {
	return strings.Contains(strings.Join(strings.Fields(result.Stdout+result.Stderr), " "), text)
}

// says stops the test unless a command ends with this status and prints each text, spacing aside.
func (op operator) says(command string, status int, texts ...string) lab.Result {
	op.t.Helper()
	result := op.egress(strings.Fields(command)...)
	if result.Status != status || slices.ContainsFunc(texts, func(text string) bool { return !has(result, text) }) {
		op.t.Fatalf("egress %s: want status %d and %q, got %v", command, status, texts, result)
	}
	return result
}

// soonSays is says for what the kernel reports a moment later.
func (op operator) soonSays(command string, texts ...string) {
	op.t.Helper()
	var last lab.Result
	defer func() {
		if op.t.Failed() {
			op.t.Logf("egress %s: %v", command, last)
		}
	}()
	op.Eventually(strings.Join(texts, " | "), func() bool {
		last = op.egress(strings.Fields(command)...)
		return !slices.ContainsFunc(texts, func(text string) bool { return !has(last, text) })
	})
}

// suggests stops the test unless the suggested policy has exactly these rules. It returns the policy.
func (op operator) suggests(who string, rules ...lab.Rule) string {
	op.t.Helper()
	text := op.says("suggest "+who, 0).Stdout
	var got struct {
		DefaultAction string
		Egress        []lab.Rule
	}
	if err := json.Unmarshal([]byte(text), &got); err != nil || got.DefaultAction != "deny" || lab.DefaultDeny(got.Egress...) != lab.DefaultDeny(rules...) {
		op.t.Fatalf("got %s (%v), want %s", text, err, lab.DefaultDeny(rules...))
	}
	return text
}
