package overlay

import (
	"fmt"
	"strconv"
	"strings"
)

// MaxProblems bounds the errors, and the warnings, that a Report lists.
const MaxProblems = 1000

// Report is what Parse found.
type Report struct {
	Files    []FileReport // the rule files, by key
	Errors   []Problem    // a single error refuses the revision
	Warnings []Problem

	// Problems past MaxProblems are only counted.
	MoreErrors, MoreWarnings int
}

// FileReport counts what one file holds.
type FileReport struct {
	Key       string
	Feed      bool
	Addresses int // addresses, CIDRs and ranges
	Names     int // names and wildcards; "||a.test^" counts once
	Ports     int // ports and port ranges
	Skipped   int // lines in a form that is skipped with a warning, and a feed's bad lines
}

// Entries is the number of rules in the file, repeats included.
func (f FileReport) Entries() int { return f.Addresses + f.Names + f.Ports }

// Problem is an error or a warning. Its text is safe to print.
type Problem struct {
	File  string // empty if it concerns the whole revision
	Line  int    // from 1; 0 if it concerns the whole file
	Cause string

	// FailsCheck marks a warning that "egress check" reports as an error. The daemon goes
	// on accepting the line, so that rules which are already in use still load.
	FailsCheck bool
}

func (p Problem) String() string {
	switch {
	case p.File == "":
		return p.Cause
	case p.Line == 0:
		return p.File + ": " + p.Cause
	}
	return fmt.Sprintf("%s:%d: %s", p.File, p.Line, p.Cause)
}

// File returns the counts for a key, which are zero if it is absent.
func (r Report) File(key string) FileReport {
	for _, file := range r.Files {
		if file.Key == key {
			return file
		}
	}
	return FileReport{Key: key}
}

// Err is nil for a good revision, and otherwise names the first errors on one line.
func (r Report) Err() error {
	if len(r.Errors) == 0 {
		return nil
	}
	const named = 10
	var texts []string
	for _, problem := range r.Errors[:min(len(r.Errors), named)] {
		texts = append(texts, problem.String())
	}
	return fmt.Errorf("%s%s", strings.Join(texts, "; "), andMore(len(r.Errors)+r.MoreErrors-len(texts)))
}

func (r *Report) fail(p Problem) {
	if len(r.Errors) == MaxProblems {
		r.MoreErrors++
		return
	}
	r.Errors = append(r.Errors, p)
}

func (r *Report) warn(p Problem) {
	if len(r.Warnings) == MaxProblems {
		r.MoreWarnings++
		return
	}
	r.Warnings = append(r.Warnings, p)
}

// tally counts the lines of one sort in a file and remembers the first few.
type tally struct {
	count int
	first []int
}

const tallyShown = 10

func (t *tally) add(line int) {
	t.count++
	if t.count <= tallyShown {
		t.first = append(t.first, line)
	}
}

func (t tally) String() string {
	numbers := make([]string, len(t.first))
	for i, line := range t.first {
		numbers[i] = strconv.Itoa(line)
	}
	return fmt.Sprintf("%d line(s) (%s%s)", t.count, strings.Join(numbers, ", "), andMore(t.count-len(t.first)))
}

func andMore(count int) string {
	if count == 0 {
		return ""
	}
	return fmt.Sprintf(" and %d more", count)
}
