package commands

import (
	"bytes"
	"compress/gzip"
	"encoding/base64"
	"strings"
	"testing"

	"fastlet-egress/cmd/egress/commands/lint"
	"fastlet-egress/internal/budget"
)

func TestCheckWarnsOfAFeedThatBlocksEverything(t *testing.T) {
	for _, key := range []string{"deny.always.feed", "audit.deny.always.feed"} {
		for lines, want := range map[string]string{
			"0.0.0.0/0":               "whole address family",
			"::/0":                    "whole address family",
			"0.0.0.0-255.255.255.255": "whole address family",
			"0.0.0.0/1\n128.0.0.0/1":  "block 100% of all public IPv4",
			"1.0.0.0-223.255.255.255": "block 100% of all public IPv4",
			"203.0.113.7/2":           "of all public IPv4",
			"2000::/4\n3000::/4":      "all public IPv6",
			"||com^":                  "top-level domain",
			"address=/org/":           "top-level domain",
			".co.uk":                  "every domain that is registered there",
		} {
			egress(t, "check", "--strict", folder(t, "deny.always", metadataRule, key, "a.test\n"+lines+"\n")).want(1, key, want, "ok: 1 warning;")
		}
	}
	egress(t, "check", folder(t, "deny.always.a", "16.0.0.0/4\n", "deny.always.b", "32.0.0.0/4\n")).want(0, "together, the feeds block")
	const bogons = "0.0.0.0/8\n10.0.0.0/8\n100.64.0.0/10\n127.0.0.0/8\n224.0.0.0/3\n198.18.0.0/15\n.duckdns.org\n"
	egress(t, "check", "--strict", folder(t, "deny.always", metadataRule, "deny.always.bogons", bogons)).want(0)
}

func TestCheckKnowsTheAuditKeys(t *testing.T) {
	dir := folder(t, "deny.always", metadataRule, "allow.always", "a.evil.test\n", "reachable.ports.cap", "443\n", "flow.log", "true\n",
		"audit.deny.always", "*.evil.test\n", "audit.reachable.ports.cap", "80\n443\n")
	egress(t, "check", dir).want(0, "audit digest", "!ignored", "allow.always:1: once the audit keys are enforced, a.evil.test has no effect",
		"audit.deny.always:1: *.evil.test does not match evil.test", "can report nothing")
	flat := egress(t, "check", "--flatten", dir).want(0, "the audit keys have no counterpart", "flow.log has no counterpart").stdout
	if strings.Contains(flat, "*.evil.test") || strings.Contains(flat, " 80\n") {
		t.Errorf("an audit rule would be enforced:\n%s", flat)
	}
	egress(t, "check", folder(t, "audit.deny.always", "10.0.0.0/33\n")).want(1, "audit.deny.always:1")
}

func TestRulesThatTheContainerCannotHoldAreRefused(t *testing.T) {
	var packed bytes.Buffer
	packer := gzip.NewWriter(&packed)
	feed := strings.Repeat("a.test\n", 100_000)
	_, _ = packer.Write([]byte(feed))
	if err := packer.Close(); err != nil {
		t.Fatal(err)
	}
	manifest := "apiVersion: v1\nkind: ConfigMap\nbinaryData:\n  deny.always.feed: " + base64.StdEncoding.EncodeToString(packed.Bytes()) + "\n"
	for name, input := range map[string]struct{ path, stdin string }{
		"a folder":                 {path: folder(t, "deny.always.feed", feed)},
		"gzip in a folder":         {path: folder(t, "deny.always.feed", packed.String())},
		"standard input":           {lint.Stdin, feed},
		"gzip in a piped manifest": {lint.Stdin, manifest},
	} {
		_, err := lint.Check(input.path, lint.Options{Stdin: strings.NewReader(input.stdin), Room: budget.MiB})
		if err == nil || !strings.Contains(err.Error(), "--pool") {
			t.Errorf("%s, with 1 MiB to spare: %v", name, err)
		}
		result, err := lint.Check(input.path, lint.Options{Stdin: strings.NewReader(input.stdin), Room: 16 * budget.MiB})
		if err != nil || len(result.Errors) > 0 {
			t.Errorf("%s, with 16 MiB to spare: %v, %v", name, result, err)
		}
	}
}
