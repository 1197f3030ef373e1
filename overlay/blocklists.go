package overlay

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"regexp"
	"slices"
	"strings"

	"fastlet-egress/internal/policy"
)

// blockListReader reads block lists that were written for other programs: dnsmasq, unbound,
// BIND and ipset. It recognises the form line by line, so lists can be concatenated.
type blockListReader struct {
	zone rpzReader
	bind bindReader
}

// read adds the meaning of an entry to l, if the entry has one of these forms. raw is the
// whole line, which some forms need because they give indentation and ";" a meaning.
func (r *blockListReader) read(l *targetLine, entry string, raw []byte) (recognised bool, err error) {
	if r.zone.continuesSOA(entry) {
		return true, nil
	}
	if r.bind.depth > 0 || r.bind.name != "" || strings.HasPrefix(entry, "zone") {
		if recognised, err := r.bind.read(l, string(raw)); recognised {
			return true, err
		}
	}
	if option, value, found := strings.Cut(entry, "="); found && isDnsmasqOption(strings.TrimSpace(option)) {
		return true, l.parseDnsmasq(strings.TrimSpace(option), strings.TrimSpace(value))
	}
	if strings.HasPrefix(entry, "local-") || strings.HasPrefix(entry, "server:") {
		if recognised, err := l.parseUnbound(entry); recognised {
			return true, err
		}
	}
	gap := strings.IndexFunc(entry, isPadding)
	if gap < 0 {
		return false, nil
	}
	if _, isHostsLine := hostsAddress(entry[:gap]); isHostsLine {
		return false, nil
	}
	if recognised, err := r.zone.read(l, entry, raw[0] == ' ' || raw[0] == '\t'); recognised {
		return true, err
	}
	return l.parseIPSet(entry)
}

// addName adds one name. Unlike a pattern of ours, it cannot hold a star.
func (l *targetLine) addName(text string, wildcard bool) error {
	name, err := policy.ParseName(text)
	if err != nil {
		return fmt.Errorf("%s: %w", policy.Quote(text), err)
	}
	l.targets = append(l.targets, policy.Target{Pattern: policy.Pattern{Name: name, Wildcard: wildcard}})
	return nil
}

// setAnswer notes the address with which a resolver would answer for the line's names.
func (l *targetLine) setAnswer(text string) error {
	address, err := netip.ParseAddr(text)
	if err != nil {
		return fmt.Errorf("%s: want the address to answer with", policy.Quote(text))
	}
	l.mapping = !isSinkhole(address)
	return nil
}

func isDnsmasqOption(name string) bool {
	return slices.Contains([]string{"address", "local", "server", "ipset", "nftset"}, name)
}

// parseDnsmasq reads an option such as "address=/a.test/b.test/0.0.0.0".
func (l *targetLine) parseDnsmasq(option, value string) error {
	parts := strings.Split(value, "/")
	if len(parts) < 3 || parts[0] != "" {
		return fmt.Errorf("%s: a dnsmasq rule is written %s=/name/", policy.Quote(value), option)
	}
	domains, answer := parts[1:len(parts)-1], parts[len(parts)-1]
	switch {
	case option == "ipset" || option == "nftset":
		return fmt.Errorf("dnsmasq's %s= fills a set and blocks nothing; to deny its names, list them one a line", option)
	case answer == "" || answer == "0.0.0.0" || answer == "#" && option == "address":
	case option == "address":
		if err := l.setAnswer(answer); err != nil {
			return err
		}
	case answer == "#":
		return skipException
	default:
		return fmt.Errorf("dnsmasq's %s= with a server forwards names and blocks nothing; to deny them, list them one a line", option)
	}
	l.subtree = true
	var firstErr error
	for _, domain := range domains {
		name, wildcard := strings.CutPrefix(domain, "*.")
		err := l.addName(strings.TrimPrefix(name, "."), wildcard)
		firstErr = cmp.Or(firstErr, err)
	}
	return firstErr
}

// parseUnbound reads `local-zone: "a.test." always_nxdomain` or `local-data: "a.test. A 0.0.0.0"`.
func (l *targetLine) parseUnbound(entry string) (recognised bool, err error) {
	clause := strings.TrimSpace(strings.TrimPrefix(entry, "server:"))
	option, value, _ := strings.Cut(clause, ":")
	words := strings.FieldsFunc(value, func(r rune) bool { return isPadding(r) || r == '"' || r == '\'' })
	switch {
	case clause == "":
		return true, nil
	case option == "local-zone" && len(words) == 2:
		return true, l.parseUnboundZone(words[0], words[1])
	case option == "local-zone":
		return true, fmt.Errorf("%s: unbound's local-zone takes a name and a type", policy.Quote(entry))
	case option != "local-data":
		return false, nil
	}
	record, ok := parseZoneRecord(words, true)
	if !ok || record.kind != "A" && record.kind != "AAAA" || len(record.data) != 1 {
		return true, fmt.Errorf("%s: unbound's local-data is read only with an A or AAAA record", policy.Quote(entry))
	}
	if err := l.setAnswer(record.data[0]); err != nil {
		return true, err
	}
	return true, l.addName(record.owner, false)
}

func (l *targetLine) parseUnboundZone(name, kind string) error {
	switch kind {
	case "always_nxdomain", "always_nodata", "always_null", "always_refuse", "always_deny",
		"deny", "refuse", "static", "redirect", "inform_deny", "inform_redirect":
		l.subtree = true
		return l.addName(name, false)
	case "transparent", "typetransparent", "always_transparent", "inform", "nodefault", "noview":
		return skipException
	}
	return fmt.Errorf("%s: not a type of unbound's local-zone that blocks a name", policy.Quote(kind))
}

// parseIPSet reads a line of "ipset save". Every set in the file counts as a deny list.
func (l *targetLine) parseIPSet(entry string) (recognised bool, err error) {
	unquoted, _, _ := strings.Cut(entry, `"`) // a comment can hold any word
	words := strings.Fields(unquoted)
	switch {
	case len(words) < 3:
		return false, nil
	case words[0] == "create":
		return strings.Contains(words[2], ":"), nil // a type such as hash:net
	case words[0] != "add":
		return false, nil
	case slices.Contains(words[3:], "nomatch"):
		return true, skipException
	}
	target, err := policy.ParseTarget(words[2])
	if err != nil || target.IsName() {
		return true, fmt.Errorf("%s: an ipset entry is read only if it is an address, a CIDR or a range, with no port or device", policy.Quote(words[2]))
	}
	l.targets = append(l.targets, target)
	return true, nil
}

// bindReader reads BIND's `zone "a.test" { type master; file "null.zone"; };`, which may span lines.
type bindReader struct {
	name  string // of the zone whose type has not been read yet
	depth int    // of the open braces
}

var (
	bindZone    = regexp.MustCompile(`^zone\s+"([^"]*)"(?:\s+(?i:in))?\s*(\{|$)`)
	bindType    = regexp.MustCompile(`(?:^|[{;\s])type\s+([\w-]+)`)
	bindComment = regexp.MustCompile(`(^|[\s;{])(//|#).*`)

	errBindType = errors.New("a BIND zone is read as a block only with type master or primary")
)

func (r *bindReader) read(l *targetLine, line string) (recognised bool, err error) {
	line = strings.Join(strings.FieldsFunc(line, isPadding), " ")
	line = strings.TrimSpace(bindComment.ReplaceAllString(line, "$1"))
	start := bindZone.FindStringSubmatch(line)
	switch {
	case start != nil && strings.Count(line, `zone "`) > 1:
		return true, errors.New("write one BIND zone statement a line")
	case start != nil:
		*r = bindReader{name: start[1]}
	case *r == bindReader{}:
		return false, nil
	case line != "" && !strings.ContainsAny(line[len(line)-1:], ";{}"):
		// A statement that was never closed must not swallow the rest of the file.
		*r = bindReader{}
		return false, nil
	}
	r.depth = max(0, r.depth+strings.Count(line, "{")-strings.Count(line, "}"))
	kind := bindType.FindStringSubmatch(line)
	closed := r.depth == 0 && strings.Contains(line, "}")
	if r.name == "" || kind == nil && !closed {
		return true, nil
	}
	name := r.name
	r.name = ""
	if kind == nil || kind[1] != "master" && kind[1] != "primary" {
		return true, errBindType
	}
	l.subtree = true
	return true, l.addName(name, false)
}
