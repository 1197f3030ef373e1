package overlay

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"fastlet-egress/internal/policy"
)

// rpzReader reads a DNS response policy zone. It works line by line, because a library's
// zone parser stops at the first bad line, and a feed's bad lines must only be skipped.
type rpzReader struct {
	started bool   // the file has shown that it is a zone
	origin  string // from $ORIGIN, with its final dot
	apex    string // the zone's own name, with its final dot; empty while it is unknown
	owner   string // of the last record

	inSOA     bool // the parentheses of the SOA record are open
	soaFields int  // that are still to come
}

// zoneRecord is "[owner] [TTL] [class] TYPE data".
type zoneRecord struct {
	owner, kind string
	data        []string
}

const soaFieldCount = 7

var zoneDuration = regexp.MustCompile(`^(?i)([0-9]+[smhdw]?)+$`)

// parseZoneRecord recognises the types of record that occur in block lists.
func parseZoneRecord(words []string, hasOwner bool) (record zoneRecord, ok bool) {
	if hasOwner && len(words) > 0 {
		record.owner, words = strings.ToLower(words[0]), words[1:]
	}
	for i, word := range words[:min(len(words), 3)] {
		switch kind := strings.ToUpper(word); kind {
		case "CNAME", "A", "AAAA", "SOA", "NS", "TXT":
			record.kind, record.data = kind, words[i+1:]
			return record, len(record.data) > 0 || kind == "SOA" // whose fields may all be on later lines
		case "IN":
		default:
			if !zoneDuration.MatchString(word) {
				return record, false
			}
		}
	}
	return record, false
}

// zoneWords splits an entry into words, without its comment and its parentheses.
func zoneWords(entry string) []string {
	entry, _, _ = strings.Cut(entry, ";")
	return strings.FieldsFunc(entry, func(r rune) bool { return isPadding(r) || r == '(' || r == ')' })
}

// continuesSOA reports whether an entry is a further line of the SOA record. A timer such as
// "1h" would otherwise be read as a name.
func (r *rpzReader) continuesSOA(entry string) bool {
	if !r.inSOA {
		return false
	}
	// Checking the fields keeps a missing ")" from swallowing the rest of the file.
	const timers = 5
	words := zoneWords(entry)
	for _, word := range words {
		if r.soaFields == 0 || r.soaFields <= timers && !zoneDuration.MatchString(word) {
			r.inSOA = false
			return false
		}
		r.soaFields--
	}
	r.inSOA = !strings.Contains(entry, ")")
	return true
}

func (r *rpzReader) read(l *targetLine, entry string, indented bool) (recognised bool, err error) {
	words := zoneWords(entry)
	if len(words) < 2 {
		return false, nil
	}
	if strings.HasPrefix(entry, "$") {
		return r.readDirective(words)
	}
	// An indented record has no owner of its own. But files also get indented as a whole.
	record, ok := parseZoneRecord(words, !indented)
	if !ok {
		record, ok = parseZoneRecord(words, indented)
	}
	if !ok || !r.started && !record.startsZone() {
		return false, nil
	}
	r.started = true
	r.owner = cmp.Or(r.absolute(record.owner), r.owner)
	if record.kind == "SOA" {
		if strings.HasSuffix(r.owner, ".") {
			r.apex = r.owner
		}
		r.inSOA = strings.Contains(entry, "(") && !strings.Contains(entry, ")")
		r.soaFields = max(0, soaFieldCount-len(record.data))
		return true, nil
	}
	if r.owner == "" || r.owner == "@" || r.owner == r.apex {
		return true, nil // the zone's own NS and the like
	}
	trigger, err := r.trigger()
	if err != nil {
		return true, err
	}
	return true, l.parseRPZRule(trigger, record)
}

// startsZone tells a record from prose such as "not a rule".
func (z zoneRecord) startsZone() bool {
	return z.kind == "SOA" || z.kind == "CNAME" || z.owner == "@" || strings.Contains(z.owner, ".")
}

func (r *rpzReader) readDirective(words []string) (recognised bool, err error) {
	switch strings.ToUpper(words[0]) {
	case "$TTL":
	case "$ORIGIN":
		r.origin = strings.TrimSuffix(r.absolute(strings.ToLower(words[1])), ".") + "."
		r.apex = cmp.Or(r.apex, r.origin)
	case "$INCLUDE", "$GENERATE":
		return true, skipZoneDirective
	default:
		return false, nil
	}
	r.started = true
	return true, nil
}

// absolute adds the origin to a relative name, if the origin is known.
func (r *rpzReader) absolute(name string) string {
	switch {
	case name == "" || r.origin == "" || strings.HasSuffix(name, "."):
		return name
	case name == "@":
		return r.origin
	}
	return name + "." + strings.TrimPrefix(r.origin, ".")
}

// trigger returns what the current owner matches: its name without the zone's.
func (r *rpzReader) trigger() (string, error) {
	name, isAbsolute := strings.CutSuffix(r.owner, ".")
	if !isAbsolute || r.apex == "" || r.apex == "." {
		return name, nil
	}
	name, inZone := strings.CutSuffix(r.owner, "."+r.apex)
	if !inZone {
		return "", fmt.Errorf("%s lies outside the response policy zone %s", policy.Quote(r.owner), policy.Quote(r.apex))
	}
	return name, nil
}

func (l *targetLine) parseRPZRule(trigger string, record zoneRecord) error {
	name, wildcard := strings.CutPrefix(trigger, "*.")
	action := strings.ToLower(record.data[0])
	switch {
	case record.kind == "NS" || record.kind == "TXT" || len(record.data) > 1:
		return fmt.Errorf("%s: an RPZ rule is read only as one CNAME, A or AAAA record", policy.Quote(trigger))
	case record.kind != "CNAME" && !strings.Contains(trigger, "."):
		return nil // the address of the zone's own name server
	case record.kind != "CNAME":
		if err := l.setAnswer(action); err != nil {
			return err
		}
	case action == "rpz-passthru." || action == "rpz-tcp-only." || action == trigger+".":
		return skipException
	default:
		l.mapping = !slices.Contains([]string{".", "*.", "rpz-drop."}, action)
	}
	switch lastLabel := name[strings.LastIndexByte(name, '.')+1:]; lastLabel {
	case "rpz-ip":
		return l.addReversedPrefix(strings.TrimSuffix(name, ".rpz-ip"))
	case "rpz-nsdname", "rpz-nsip", "rpz-client-ip":
		return skipRPZTrigger
	}
	return l.addName(name, wildcard)
}

// addReversedPrefix reads RPZ's spelling of a CIDR: "24.0.2.0.192", or "32.zz.db8.2001".
func (l *targetLine) addReversedPrefix(text string) error {
	length, rest, _ := strings.Cut(text, ".")
	parts := strings.Split(rest, ".")
	slices.Reverse(parts)
	address := strings.Join(parts, ".")
	if len(parts) != 4 || slices.Contains(parts, "zz") {
		address = strings.NewReplacer(".zz.", "::", ".zz", "::", "zz.", "::", "zz", "::", ".", ":").Replace(address)
	}
	target, err := policy.ParseTarget(address + "/" + length)
	if err != nil {
		return fmt.Errorf("rpz-ip: %w", err)
	}
	l.targets = append(l.targets, target)
	return nil
}
