package lint

import (
	"cmp"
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
	deny := &cmp.Or(r.Overlay.Audit, r.Overlay).Deny // an audited feed is checked as it will be enforced
	r.adviseOnReach(deny)
	apexesByFile := findOpenApexes(deny)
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
		if open := apexesByFile[file.Key]; open.count > 0 {
			r.warn(file.Key, open.firstLine,
				`%s does not match %s itself, and the feed has %d such wildcard(s); to deny those domains too, turn "*." into ".", as with sed 's/^\*\././'`,
				open.first, open.first.Name, open.count)
		}
	}
}

// openApexes counts the wildcards of one file whose parent names are not denied.
type openApexes struct {
	count     int
	first     policy.Pattern
	firstLine int
}

func findOpenApexes(deny *policy.List) map[string]openApexes {
	byFile := map[string]openApexes{}
	for pattern, place := range deny.Patterns() {
		if !hasApex(policy.Target{Pattern: pattern}) {
			continue
		}
		if _, denied := deny.MatchName(pattern.Name); denied {
			continue
		}
		open := byFile[place.File]
		if open.count == 0 || place.Number < open.firstLine {
			open.first, open.firstLine = pattern, place.Number
		}
		open.count++
		byFile[place.File] = open
	}
	return byFile
}

func looksSwitchedOff(key string) bool {
	key, _, _ = strings.Cut(key, "@") // a key of a further ConfigMap ends in that ConfigMap's name
	ending := strings.ToLower(path.Ext(strings.NewReplacer("-", ".", "_", ".").Replace(key)))
	return slices.Contains(switchedOffEndings, strings.TrimPrefix(ending, "."))
}
