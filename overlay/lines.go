package overlay

import (
	"errors"
	"fmt"
	"maps"
	"slices"

	"fastlet-egress/internal/policy"
)

// lineState is what a fileParser remembers about the lines that it has read.
type lineState struct {
	raw        []byte // the current line
	line       targetLine
	blockLists blockListReader
	sawAdblock bool // an earlier line starts with "||"

	good     int
	bad      tally
	firstBad []Problem // a feed's first bad lines; summarize makes them warnings or errors
	skipped  map[skipReason]*tally

	// Lines that were read, and get one warning for the whole file.
	mappings, wholeFamilies, topLevelDomains tally
}

func (f *fileParser) parseLine(line []byte) {
	f.raw = line
	entry := string(entryOf(line))
	var err error
	switch {
	case len(line) > MaxLineLength:
		err = errLineLength
	case entry == "":
		return
	default:
		err = f.parseEntry(entry)
	}
	if err == nil {
		f.good++
		return
	}
	f.entriesLeft--
	if reason, isSkipped := errors.AsType[skipReason](err); isSkipped {
		f.skip(reason)
		return
	}
	if f.kind != feedKey {
		f.report.fail(f.badLine(entry, err))
		return
	}
	f.bad.add(f.number)
	if f.bad.count <= tallyShown {
		f.firstBad = append(f.firstBad, f.badLine(entry, err))
	}
}

func (f *fileParser) skip(reason skipReason) {
	if reason == skipRegexp && f.kind != feedKey {
		f.report.warn(Problem{
			File: f.counts.Key, Line: f.number, FailsCheck: true,
			Cause: "this is a regular expression, which is not read and matches nothing; " + convertRegexp,
		})
		f.counts.Skipped++
		return
	}
	if f.skipped == nil {
		f.skipped = map[skipReason]*tally{}
	}
	if f.skipped[reason] == nil {
		f.skipped[reason] = new(tally)
	}
	f.skipped[reason].add(f.number)
}

// badLine describes the current line. If the line is in a form that is not read, the
// parser's own error would name a symptom, such as a comma, and not the cause.
func (f *fileParser) badLine(entry string, err error) Problem {
	problem := Problem{File: f.counts.Key, Line: f.number, Cause: err.Error()}
	holdsTargets := slices.Contains([]keyKind{denyKey, feedKey, allowKey, leasableKey, logSkipKey}, f.kind)
	_, isPrecise := errors.AsType[preciseError](err)
	if !holdsTargets || isPrecise || len(f.report.Errors) == MaxProblems {
		return problem
	}
	if advice := adviceOnForm(entry); advice != "" {
		problem.Cause = policy.Quote(entry) + ": " + advice
	}
	return problem
}

// preciseError is about a line whose form is known, so that no other form need be guessed.
type preciseError struct{ error }

// summarize reports what was left out of a file that has been read to its end.
func (f *fileParser) summarize() {
	about := func(format string, args ...any) Problem {
		return Problem{File: f.counts.Key, Cause: fmt.Sprintf(format, args...)}
	}
	f.counts.Skipped += f.bad.count
	note := f.report.warn
	if f.bad.count > f.good {
		note = f.report.fail
		note(about("more bad lines (%d) than good (%d); is it a block list?", f.bad.count, f.good))
	} else if f.bad.count > 0 {
		note(about("skipped %s that are not rules", f.bad))
	}
	for _, problem := range f.firstBad {
		note(problem)
	}
	for _, reason := range slices.Sorted(maps.Keys(f.skipped)) {
		f.counts.Skipped += f.skipped[reason].count
		f.report.warn(about("skipped %s of %s", f.skipped[reason], reason))
	}
	if f.mappings.count > 0 {
		f.report.warn(about("%s give names a real address: the names are denied, the address is not", f.mappings))
	}
	if f.wholeFamilies.count > 0 {
		f.report.warn(about("%s block a whole address family, for every sandbox", f.wholeFamilies))
	}
	if f.topLevelDomains.count > 0 {
		f.report.warn(about("%s block a whole top-level domain, for every sandbox", f.topLevelDomains))
	}
}
