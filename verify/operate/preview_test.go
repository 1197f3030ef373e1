package operate

import (
	"encoding/json"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"fastlet-egress/subjects/api/inspect"
	"fastlet-egress/verify/lab"
)

// step is one thing that a job does: a lookup of name, unless that is empty, and then a flow, unless port is zero.
type step struct {
	name, address, protocol string
	port                    int
}

var job = []step{
	{"web.test", lab.Web, "tcp", 443},
	{"web.test", lab.Web, "tcp", 8080},
	{"web.test", lab.Web, "udp", lab.UDPPort},
	{"other.test", lab.Other, "tcp", 443},
	{"db.test", lab.Cluster, "tcp", 80},
	{"", lab.Web2, "tcp", 443},
	{"", lab.Web2, "tcp", 8080},
	{"idle.test", "", "", 0},
}

func (s step) works(box *lab.Sandbox) bool {
	switch {
	case s.name != "" && len(box.Lookup(s.name).Addresses()) == 0:
		return false
	case s.port == 0:
		return true
	case s.protocol == "udp":
		return box.UDP(s.address, s.port) == lab.Passes
	case s.name != "" && s.port != 8080:
		_, err := box.Visit(s.name, s.address, s.port)
		return err == nil
	}
	return box.TCP(s.address, s.port) == lab.Passes
}

// failures runs the job's steps side by side.
func failures(box *lab.Sandbox) map[step]bool {
	failed := map[step]bool{}
	var mu sync.Mutex
	var steps sync.WaitGroup
	for _, s := range job {
		steps.Go(func() {
			if !s.works(box) {
				mu.Lock()
				defer mu.Unlock()
				failed[s] = true
			}
		})
	}
	steps.Wait()
	return failed
}

// foretold returns the steps that a preview says would fail.
func (op operator) foretold(args string) map[step]bool {
	failing := map[step]bool{}
	for line := range strings.Lines(op.says("preview --json "+args, 1).Stdout) {
		var d inspect.Denial
		if err := json.Unmarshal([]byte(line), &d); err != nil {
			op.t.Fatal(err)
		}
		s := step{name: string(d.Name), protocol: d.Protocol, port: int(d.Port)}
		if d.Address.IsValid() {
			s.address = d.Address.String()
		}
		failing[s] = true
	}
	return failing
}

func TestAPreviewListsExactlyWhatEnforcingDenies(t *testing.T) {
	t.Parallel()
	for _, mode := range []string{modeNFT, modeProxy} {
		t.Run(mode, func(t *testing.T) {
			op := newOperator(t)
			op.World.Zone.Add("idle.test", "198.51.100.99")
			op.ConfigMap.Publish(lab.Rules{"deny.action": "reject\n"}) // so that no step waits for a timeout
			op.Egress.Start(lab.Settings{"MODE": mode})
			wide := lab.DefaultDeny(lab.Allow("*.test"), lab.Allow(lab.Cluster), lab.Allow(lab.Web2))
			box := op.Sandbox("a").Activate(wide)
			if failed := failures(box); len(failed) > 0 {
				t.Fatalf("these steps fail under the wide policy: %v", failed)
			}
			op.says("preview a --policy "+op.file("wide.json", wide), 0, "0 of")

			tight := lab.DefaultDeny(lab.Allow("web.test", 443), lab.Allow("db.test"), lab.Allow(lab.Web2, 8080))
			rules := lab.Rules{lab.DenyAlways: "other.test\nidle.test\n10.0.0.0/8\n", lab.PortCap: "80\n443\n", "deny.action": "reject\n"}
			for key, content := range rules {
				op.file("next/"+key, content)
			}
			byPolicy := op.foretold("a --policy " + op.file("tight.json", tight))
			byRules := op.foretold("--rules " + filepath.Join(op.Dir, "next"))
			suggested := op.says("suggest a --ports", 0).Stdout

			box.RemoveBinding().OK()
			if afterwards := op.foretold("--rules " + filepath.Join(op.Dir, "next")); !maps.Equal(afterwards, byRules) {
				t.Errorf("once the job has ended, the preview has %v, and before it had %v", afterwards, byRules)
			}
			if failed := failures(op.Sandbox("suggested").Activate(suggested)); len(failed) > 0 {
				t.Errorf("these steps fail under %s: %v", suggested, failed)
			}
			if failed := failures(op.Sandbox("tight").Activate(tight)); !maps.Equal(failed, byPolicy) {
				t.Errorf("the policy denies %v, and its preview has %v", failed, byPolicy)
			}
			op.ConfigMap.Apply(rules)
			if failed := failures(op.Sandbox("capped").Activate(wide)); !maps.Equal(failed, byRules) {
				t.Errorf("the rules deny %v, and their preview has %v", failed, byRules)
			}
		})
	}
}

func TestUsesComeInPages(t *testing.T) {
	op := newOperator(t)
	op.Egress.Start()
	// Large policies are the cheapest way to fill a page.
	var rules []lab.Rule
	for i := range 200 {
		rules = append(rules, lab.Deny(fmt.Sprint(strings.Repeat(strings.Repeat("x", 57)+".", 4), i, ".test")))
	}
	var uids []string
	for i := range 13 {
		uids = append(uids, fmt.Sprintf("box-%02d", i))
		box := op.Sandbox(uids[i]).Activate(lab.DefaultAllow(rules...))
		box.Resolves("web.test", lab.Web)
		if i == 12 {
			box.RemoveBinding().OK()
		}
	}

	var listed []string
	pages := 0
	for query := ""; pages < len(uids); {
		var page inspect.HistoryPage
		if err := json.Unmarshal([]byte(op.API.Get(inspect.Prefix+"uses"+query).OK().Body), &page); err != nil {
			t.Fatal(err)
		}
		pages++
		for _, history := range page.Subjects {
			listed = append(listed, history.UID)
		}
		if page.Next == "" {
			break
		}
		query = "?after=" + page.Next
	}
	if pages != 2 || !slices.Equal(listed, uids) {
		t.Errorf("%d pages list %v, want 2 pages with %v", pages, listed, uids)
	}
	candidate := filepath.Dir(op.file("candidate/deny.always", "web.test\n"))
	op.says("preview --rules "+candidate, 1, "box-00", "box-12", "in 13 subjects")
}
