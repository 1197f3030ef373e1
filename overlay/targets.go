package overlay

import (
	"fmt"

	"fastlet-egress/internal/policy"
)

// parseTargets reads one entry of a list of targets, and adds its targets to list.
func (f *fileParser) parseTargets(entry string, list *policy.ListBuilder) error {
	err := f.line.parse(entry)
	if f.line.mapping && len(f.line.targets) > 0 {
		// A published hosts file may point its names at a sinkhole server. But an
		// operator who writes "10.1.2.3 db.test" may just as well mean the address.
		if f.kind != feedKey {
			return fmt.Errorf(`%s: is the address meant, or the name? Write one target a line, and "#" before a comment`, policy.Quote(entry))
		}
		f.mappings.add(f.number)
	}
	for _, target := range f.line.targets {
		if f.kind == logSkipKey && !target.IsName() {
			return fmt.Errorf("%s: only names belong here", policy.Quote(entry))
		}
		f.add(list, target)
		if f.line.subtree && target.IsName() && !target.Pattern.Wildcard {
			target.Pattern.Wildcard = true
			list.Add(target, f.counts.Key, f.number)
		}
	}
	return err
}

// summarize reports what was left out of a file that has been read to its end.
func (f *fileParser) summarize() {
	f.counts.Skipped = f.bad.count + f.adblock.count
	about := func(format string, args ...any) Problem {
		return Problem{File: f.counts.Key, Cause: fmt.Sprintf(format, args...)}
	}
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
	if f.adblock.count > 0 {
		f.report.warn(about("skipped %s of %v", f.adblock, errAdblockSyntax))
	}
	if f.mappings.count > 0 {
		f.report.warn(about("%s give names a real address: the names are denied, the address is not", f.mappings))
	}
}
