package lint

import (
	"path"
	"slices"
	"strings"

	"fastlet-egress/internal/policy"
	"fastlet-egress/overlay"
)

// switchedOffEndings are what people add to a file's name to take it out of use.
var switchedOffEndings = []string{"disabled", "disable", "off", "inactive", "unused", "ignore", "ignored", "example", "sample"}

// adviseOnFeeds warns of feeds that block less, or more, than they seem to. The operator
// cannot edit a feed line by line, so each gets one warning of a kind.
func (r *Result) adviseOnFeeds(files []overlay.FileReport) {
	openApexes := map[string][]policy.RuleSummary{}
	for _, rule := range patternsOf(&r.Overlay.Deny, r.leavesApexOpen) {
		openApexes[rule.Place.File] = append(openApexes[rule.Place.File], rule)
	}
	for _, file := range files {
		if !file.Feed {
			continue
		}
		if file.Entries() == 0 {
			r.warn(file.Key, 0, "the feed holds no rule, so it blocks nothing; did its download fail?")
		}
		if looksSwitchedOff(file.Key) {
			r.warn(file.Key, 0, "is in force despite its name; to switch a feed off, remove it or end its name in .bak")
		}
		if open := openApexes[file.Key]; len(open) > 0 {
			first := open[0].Target.Pattern
			r.warn(file.Key, open[0].Place.Number,
				`%s does not match %s itself, and the feed has %d such wildcard(s); to deny those domains too, turn "*." into ".", as with sed 's/^\*\././'`,
				first, first.Name, len(open))
		}
	}
}

func (r *Result) leavesApexOpen(p policy.Pattern, _ policy.Place) bool {
	if !hasApex(policy.Target{Pattern: p}) {
		return false
	}
	_, denied := r.Overlay.Deny.MatchName(p.Name)
	return !denied
}

func looksSwitchedOff(key string) bool {
	key, _, _ = strings.Cut(key, "@") // a key of a further ConfigMap ends in that ConfigMap's name
	ending := strings.ToLower(path.Ext(strings.NewReplacer("-", ".", "_", ".").Replace(key)))
	return slices.Contains(switchedOffEndings, strings.TrimPrefix(ending, "."))
}
