package overlay

import (
	"errors"
	"fmt"
	"strings"

	"fastlet-egress/internal/policy"
)

// parseTargets reads one entry of a list of targets, and adds its targets to list.
func (f *fileParser) parseTargets(entry string, list *policy.ListBuilder) error {
	err := f.readTargetLine(entry)
	if f.line.mapping && len(f.line.targets) > 0 {
		// A published hosts file may point its names at a sinkhole server. But an
		// operator who writes "10.1.2.3 db.test" may just as well mean the address.
		if f.kind != feedKey {
			return preciseError{fmt.Errorf(`%s: is the address meant, or the name? Write one target a line, and "#" before a comment`, policy.Quote(entry))}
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
		f.noteReach(target)
	}
	return err
}

// readTargetLine sets f.line to the meaning of an entry.
func (f *fileParser) readTargetLine(entry string) error {
	f.line = targetLine{targets: f.line.targets[:0]}
	if f.kind == feedKey && isSlashComment(entry) {
		return nil
	}
	// In an adblock list, ".a.test." matches a part of a name, as in "www.a.test.example".
	f.sawAdblock = f.sawAdblock || strings.HasPrefix(entry, "||")
	if f.kind == feedKey && f.sawAdblock && strings.HasPrefix(entry, ".") && strings.HasSuffix(entry, ".") {
		return skipAdblock
	}
	recognised, err := f.blockLists.read(&f.line, entry, f.raw)
	if !recognised {
		return f.line.parse(entry)
	}
	if f.kind != feedKey && f.kind != denyKey {
		f.line.targets = nil
		if strings.HasPrefix(entry, "$") {
			return skipAdblock
		}
		return preciseError{fmt.Errorf("%s: this is a line of a block list, which only %s and its feeds can hold", policy.Quote(entry), KeyDeny)}
	}
	if _, isSkipped := errors.AsType[skipReason](err); err != nil && !isSkipped {
		return preciseError{err}
	}
	return err
}

// isSlashComment recognises the comments of BIND's lists, but not a URL such as "//a.test/".
func isSlashComment(entry string) bool {
	rest := strings.TrimLeft(entry, "/")
	return strings.HasPrefix(entry, "//") && (rest == "" || isPadding(rune(rest[0])))
}

// noteReach warns of a target that matches much more than such a file usually means.
func (f *fileParser) noteReach(target policy.Target) {
	switch {
	case f.kind == allowKey:
		if warning := target.Pattern.Warning(); warning != "" {
			f.report.warn(Problem{File: f.counts.Key, Line: f.number, Cause: warning})
		}
	case f.kind != feedKey:
	case target.IsName():
		if target.Pattern.Wildcard && !strings.Contains(string(target.Pattern.Name), ".") {
			f.topLevelDomains.add(f.number)
		}
	case target.Addrs.From().IsUnspecified() && !target.Addrs.To().Next().IsValid():
		f.wholeFamilies.add(f.number)
	}
}
