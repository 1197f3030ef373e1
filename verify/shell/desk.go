package main

import (
	"fmt"
	"io"
	"maps"
	"net/http"
	"os"
	"path/filepath"
	"strings"

	"fastlet-egress/verify/lab"
)

// desk is the folder that the user edits. It stands in for kubectl edit and the
// OpenSandbox server.
type desk struct {
	t   lab.T
	lab *lab.Lab
	box *lab.Sandbox
	dir string

	rules, rulesSeen   lab.Rules // as passed on, and as last read
	policy, policySeen string
	logged             int // bytes of the log that were looked at
}

func (d *desk) must(err error) {
	if err != nil {
		d.t.Fatalf("%v", err)
	}
}

func (d *desk) layOut() {
	d.must(os.MkdirAll(filepath.Join(d.dir, "rules"), 0o755))
	for key, text := range d.rules {
		d.must(os.WriteFile(filepath.Join(d.dir, "rules", key), []byte(text), 0o644))
	}
	d.must(os.WriteFile(filepath.Join(d.dir, policyFile), []byte(d.policy), 0o644))
	d.logged = len(d.lab.Egress.Log())
}

// passOnEdits acts on what has stayed the same for two calls, which a file
// that is half saved does not.
func (d *desk) passOnEdits(out io.Writer) {
	rules := d.readRules()
	if maps.Equal(rules, d.rulesSeen) && !maps.Equal(rules, d.rules) {
		d.rules = rules
		d.lab.ConfigMap.Publish(rules)
	}
	d.rulesSeen = rules

	if text, err := os.ReadFile(filepath.Join(d.dir, policyFile)); err == nil {
		policy := string(text)
		if policy == d.policySeen && policy != d.policy {
			d.policy = policy
			fmt.Fprintf(out, "\r\n[egress] %s: %v\r\n", policyFile, verdictOn(d.box.SetBinding(policy)))
		}
		d.policySeen = policy
	}
	d.showRuleNews(out)
}

func verdictOn(reply lab.Reply) string {
	if reply.Status == http.StatusOK {
		return "applied"
	}
	return "refused, and the last policy stays: " + reply.String()
}

func (d *desk) readRules() lab.Rules {
	rules := lab.Rules{}
	paths, _ := filepath.Glob(filepath.Join(d.dir, "rules", "[^.#]*[^~]")) // no editor's swap or backup files
	for _, path := range paths {
		if text, err := os.ReadFile(path); err == nil {
			rules[filepath.Base(path)] = string(text)
		}
	}
	return rules
}

func (d *desk) showRuleNews(out io.Writer) {
	for line := range strings.Lines(d.lab.Egress.Log()[d.logged:]) {
		if !strings.HasSuffix(line, "\n") {
			return
		}
		d.logged += len(line)
		if entry := lab.ParseLog(line); strings.Contains(entry.Message, "operator rules") {
			fmt.Fprintf(out, "\r\n[egress] %s\r\n", strings.TrimSuffix(entry.Message+": "+entry.Error, ": "))
		}
	}
}
