package commands

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"fastlet-egress/subjects/api/inspect"
)

// poolStatus is the status of several pods.
type poolStatus struct {
	Pods      []podStatus `json:"pods"`
	Revisions []revision  `json:"revisions"` // the most common first
}

// podStatus has either a status or an error.
type podStatus struct {
	Pod string `json:"pod"`
	*inspect.Status
	Error string `json:"error,omitempty"`
}

func (p podStatus) well() bool { return p.Status != nil && len(p.Problems) == 0 }

// revision is one version of the operator's rules, and the pods that enforce it.
type revision struct {
	inspect.RulesRevision
	Pods []string `json:"pods"`
}

func summarisePool(answers []answer[inspect.Status]) poolStatus {
	pool := poolStatus{Revisions: []revision{}}
	for _, a := range answers {
		if a.err != nil {
			pool.Pods = append(pool.Pods, podStatus{Pod: a.pod, Error: withoutPod(a.err).Error()})
			continue
		}
		s := &a.value
		pool.Pods = append(pool.Pods, podStatus{Pod: a.pod, Status: s})
		i := slices.IndexFunc(pool.Revisions, func(r revision) bool { return r.RulesRevision == s.RulesRevision })
		if i < 0 {
			i = len(pool.Revisions)
			pool.Revisions = append(pool.Revisions, revision{RulesRevision: s.RulesRevision})
		}
		pool.Revisions[i].Pods = append(pool.Revisions[i].Pods, a.pod)
	}
	slices.SortStableFunc(pool.Revisions, func(a, b revision) int { return cmp.Compare(len(b.Pods), len(a.Pods)) })
	return pool
}

func reportPool(out *output, pool poolStatus) error {
	well := len(pool.Revisions) == 1 && !slices.ContainsFunc(pool.Pods, func(p podStatus) bool { return !p.well() })
	if out.json {
		if err := out.encode(pool); err != nil {
			return err
		}
	} else {
		printPods(out, pool.Pods)
		printRevisions(out, pool.Revisions)
		printPoolFindings(out, pool, well)
	}
	if !well {
		return errNegativeAnswer
	}
	return nil
}

func shortDigest(digest string) string { return fmt.Sprintf("%.12s", digest) }

func printPods(out *output, pods []podStatus) {
	rows := newTable("POD", "STATUS", "VERSION", "DIGEST", "CONFIGS", "AUDIT", "SUBJECTS", "MEMORY")
	for _, p := range pods {
		word := "ok"
		switch {
		case p.Status == nil:
			rows.add(p.Pod, "failed", "", "", "", "", "", "")
			continue
		case len(p.Problems) > 0:
			word = "error"
		case len(p.Warnings) > 0:
			word = "warning"
		}
		rows.add(p.Pod, word, p.Version, shortDigest(p.Digest), shortDigest(p.ConfigsDigest), shortDigest(p.AuditDigest),
			fmt.Sprint(p.Subjects.Total), describeMemory(p.Memory))
	}
	out.table(rows)
}

func printRevisions(out *output, revisions []revision) {
	if len(revisions) < 2 {
		return
	}
	rows := newTable("DIGEST", "CONFIGS", "AUDIT", "FLOW LOG", "PODS", "NAMES")
	for _, r := range revisions {
		rows.add(shortDigest(r.Digest), shortDigest(r.ConfigsDigest), shortDigest(r.AuditDigest), onOrOff(r.FlowLog), fmt.Sprint(len(r.Pods)), listSome(r.Pods))
	}
	out.linef("")
	out.table(rows)
}

// printPoolFindings says each thing once, however many pods have it.
func printPoolFindings(out *output, pool poolStatus, well bool) {
	warnings, problems := map[string][]string{}, map[string][]string{}
	for _, p := range pool.Pods {
		if p.Status == nil {
			problems[p.Error] = append(problems[p.Error], p.Pod)
			continue
		}
		for _, text := range p.Warnings {
			warnings[text] = append(warnings[text], p.Pod)
		}
		for _, text := range p.Problems {
			problems[text] = append(problems[text], p.Pod)
		}
	}
	printAll := func(label string, podsWith map[string][]string) {
		byFirstPod := func(a, b string) int {
			return cmp.Or(strings.Compare(podsWith[a][0], podsWith[b][0]), strings.Compare(a, b))
		}
		for _, text := range slices.SortedFunc(maps.Keys(podsWith), byFirstPod) {
			out.labelled(label, "%s: %s", listSome(podsWith[text]), text)
		}
	}
	out.linef("")
	printAll("warning", warnings)
	printAll("error", problems)
	if len(pool.Revisions) > 1 {
		out.labelled("error", "the pods enforce %d different revisions", len(pool.Revisions))
	}
	if well {
		out.labelled("ok", "revision %s is in force on %s", shortDigest(pool.Revisions[0].Digest), count(len(pool.Pods), "pod"))
	}
}
