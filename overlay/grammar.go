package overlay

import (
	"fmt"
	"net/netip"
	"strings"
	"unicode/utf8"

	"fastlet-egress/internal/policy"
)

// targetLine is the meaning of one entry in a list of targets.
type targetLine struct {
	targets []policy.Target
	subtree bool // each name stands for everything below it too
	mapping bool // the line maps names to a real address or host, not to a sinkhole
}

// parse reads an entry in our own grammar into an empty targetLine. A hosts line with
// a bad name yields both its good names and an error.
func (l *targetLine) parse(entry string) error {
	if isAdblock(entry) {
		return l.parseAdblock(entry)
	}
	if gap := strings.IndexFunc(entry, isPadding); gap >= 0 {
		first, rest := entry[:gap], strings.TrimLeftFunc(entry[gap:], isPadding)
		if spacedRange := strings.HasSuffix(first, "-") || strings.HasPrefix(rest, "-"); !spacedRange {
			return l.parseHosts(entry, first, rest)
		}
	}
	if domain, dotted := strings.CutPrefix(entry, "."); dotted {
		l.subtree = true
		return l.addName(domain, false)
	}
	target, err := policy.ParseTarget(entry)
	if err != nil {
		return err
	}
	// ASCII appended to a UTF-16 file decodes to one run of ideographs, which is a valid name.
	if !strings.Contains(target.Pattern.String(), ".") && utf8.RuneCountInString(entry) != len(entry) {
		return fmt.Errorf("%s: not a name; does the file mix encodings?", policy.Quote(entry))
	}
	l.targets = append(l.targets, target)
	return nil
}

func isAdblock(entry string) bool {
	return strings.HasPrefix(entry, "|") || strings.HasPrefix(entry, "@@") ||
		strings.ContainsAny(entry, "^$") || strings.Contains(entry, "##")
}

// parseAdblock reads "||a.test^". Other filters are about URLs or page elements, which a
// firewall cannot see.
func (l *targetLine) parseAdblock(entry string) error {
	filter, options, hasOptions := strings.Cut(entry, "$")
	rest, anchored := strings.CutPrefix(filter, "||")
	host, closed := strings.CutSuffix(rest, "^")
	if !anchored || !closed {
		return whyNotAdblock(entry)
	}
	// Any other option narrows the filter to some requests, or cancels it.
	for option := range strings.SplitSeq(options, ",") {
		if hasOptions && option != "all" && option != "important" {
			return skipAdblock
		}
	}
	target, err := policy.ParseTarget(host)
	// Adblock's star also matches dots, so it is not the star of our patterns.
	if err != nil || target.Pattern.HasStar() {
		return skipAdblock
	}
	l.targets, l.subtree = append(l.targets, target), true
	return nil
}

// hostsAddress reads the first word of a hosts line.
func hostsAddress(word string) (netip.Addr, bool) {
	if word == "0" { // inet_aton's spelling of 0.0.0.0, which compact hosts files use
		return netip.IPv4Unspecified(), true
	}
	address, err := netip.ParseAddr(word)
	return address, err == nil
}

func (l *targetLine) parseHosts(entry, first, names string) (firstErr error) {
	address, ok := hostsAddress(first)
	if !ok {
		return errSeveralWords(entry)
	}
	l.mapping = !isSinkhole(address)
	for name := range strings.FieldsFuncSeq(names, isPadding) {
		if !l.mapping && isHostsBoilerplate(name) {
			continue
		}
		pattern, err := policy.ParsePattern(name)
		switch {
		case err != nil && l.mapping:
			// This is a row of a table, in which a name may be the address's owner.
			l.targets = l.targets[:0]
			return errSeveralWords(entry)
		case err == nil && (!l.mapping || strings.Contains(string(pattern.Name), ".")):
			l.targets = append(l.targets, policy.Target{Pattern: pattern})
		case firstErr != nil:
		case l.mapping:
			firstErr = errSeveralWords(entry)
		default:
			firstErr = preciseError{fmt.Errorf("%s: a hosts line lists names: %w", policy.Quote(name), err)}
		}
	}
	return firstErr
}

func errSeveralWords(entry string) error {
	return fmt.Errorf(`%s: write one target a line, and "#" before a comment`, policy.Quote(entry))
}

// isSinkhole reports whether a hosts line with this address blocks its names. The
// broadcast address and fe00::/7 count too, because stock hosts files use them.
func isSinkhole(address netip.Addr) bool {
	address = address.Unmap().WithZone("")
	return address.IsUnspecified() || address.IsLoopback() ||
		address == netip.AddrFrom4([4]byte{255, 255, 255, 255}) || address.Is6() && address.As16()[0] >= 0xfe
}

func isHostsBoilerplate(name string) bool {
	switch strings.ToLower(strings.TrimSuffix(name, ".")) {
	case "localhost", "localhost.localdomain", "localhost4", "localhost4.localdomain4", "localhost6",
		"localhost6.localdomain6", "local", "broadcasthost", "0.0.0.0", "ip6-localhost", "ip6-loopback",
		"ip6-localnet", "ip6-mcastprefix", "ip6-allnodes", "ip6-allrouters", "ip6-allhosts":
		return true
	}
	return false
}
