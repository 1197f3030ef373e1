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

// workspace is the folder that the user edits. It stands in for kubectl edit and the
// OpenSandbox server.
type workspace struct {
	t   lab.T
	lab *lab.Lab
	box *lab.Sandbox
	dir string

	rules, rulesSeen lab.Rules // as sent to the daemon, and as last read
	policy, vault    document
	logged           int // bytes of the log that were looked at
}

// document is a JSON file's text, as sent to the daemon and as last read.
type document struct{ sent, seen string }

func (w *workspace) must(err error) {
	if err != nil {
		w.t.Fatalf("%v", err)
	}
}

func (w *workspace) writeFiles() {
	w.must(os.MkdirAll(filepath.Join(w.dir, "rules"), 0o755))
	for key, text := range w.rules {
		w.must(os.WriteFile(filepath.Join(w.dir, "rules", key), []byte(text), 0o644))
	}
	w.must(os.WriteFile(filepath.Join(w.dir, policyFile), []byte(w.policy.sent), 0o644))
	w.must(os.WriteFile(filepath.Join(w.dir, "example-"+vaultFile), []byte(lab.BearerVault(token, gitHost)+"\n"), 0o644))
	w.logged = len(w.lab.Egress.Log())
}

// applyEdits sends the user's edits to the daemon. A file counts only once it has
// been the same at two calls in a row, so a half-saved file is never sent.
func (w *workspace) applyEdits(out io.Writer) {
	rules := w.readRules()
	if maps.Equal(rules, w.rulesSeen) && !maps.Equal(rules, w.rules) {
		w.rules = rules
		w.lab.ConfigMap.Publish(rules)
	}
	w.rulesSeen = rules

	w.applyDocument(out, policyFile, &w.policy, w.box.SetBinding)
	w.applyDocument(out, vaultFile, &w.vault, w.box.PutVault)
	w.showReloads(out)
}

func (w *workspace) applyDocument(out io.Writer, name string, doc *document, send func(string) lab.Reply) {
	content, err := os.ReadFile(filepath.Join(w.dir, name))
	if err != nil {
		return
	}
	text := string(content)
	if text == doc.seen && text != doc.sent {
		doc.sent = text
		fmt.Fprintf(out, "\r\n[egress] %s: %s\r\n", name, describe(send(text)))
	}
	doc.seen = text
}

func describe(reply lab.Reply) string {
	if reply.Status == http.StatusOK || reply.Status == http.StatusCreated {
		return "applied"
	}
	return "refused, and the last version stays: " + reply.String()
}

func (w *workspace) readRules() lab.Rules {
	rules := lab.Rules{}
	paths, _ := filepath.Glob(filepath.Join(w.dir, "rules", "[^.#]*[^~]")) // no editor's swap or backup files
	for _, path := range paths {
		if text, err := os.ReadFile(path); err == nil {
			rules[filepath.Base(path)] = string(text)
		}
	}
	return rules
}

func (w *workspace) showReloads(out io.Writer) {
	for line := range strings.Lines(w.lab.Egress.Log()[w.logged:]) {
		if !strings.HasSuffix(line, "\n") {
			return
		}
		w.logged += len(line)
		if entry := lab.ParseLog(line); strings.Contains(entry.Message, "operator rules") {
			fmt.Fprintf(out, "\r\n[egress] %s\r\n", strings.TrimSuffix(entry.Message+": "+entry.Error, ": "))
		}
	}
}
