package policy

import (
	"errors"
	"fmt"
	"iter"
	"strconv"
	"strings"
	"unicode/utf8"

	"golang.org/x/net/idna"
)

// The limits of RFC 1035, in text form.
const (
	maxNameLength  = 253
	maxLabelLength = 63
)

// Name is a host name in canonical form: lower case, punycode, no final dot.
// A byte that is not valid in a host name appears as \DDD, so a Name is safe to
// print, is valid DNS presentation format, and its dots always separate labels.
// The root is the empty Name.
type Name string

// punycode maps and encodes without IDNA's strict checks, because real names often
// have underscores, or hyphens where IDNA forbids them.
var punycode = idna.New(idna.MapForLookup(), idna.StrictDomainName(false), idna.CheckHyphens(false))

// ParseName reads a host name as a person or a client writes it.
func ParseName(text string) (Name, error) {
	if len(text) > 4*maxNameLength {
		return "", errNameTooLong
	}
	if !isASCII(text) {
		ascii, err := punycode.ToASCII(text)
		if err != nil || !utf8.ValidString(text) {
			return "", errors.New("not a valid international name")
		}
		text = ascii
	}
	text = strings.ToLower(strings.TrimSuffix(text, "."))
	if len(text) > maxNameLength {
		return "", errNameTooLong
	}
	var last string
	for label := range strings.SplitSeq(text, ".") {
		if err := checkLabel(label); err != nil {
			return "", err
		}
		last = label
	}
	if strings.Trim(last, "0123456789-") == "" {
		return "", errors.New("neither a valid address nor a name")
	}
	return Name(text), nil
}

var errNameTooLong = fmt.Errorf("a name has at most %d characters", maxNameLength)

func checkLabel(label string) error {
	switch {
	case label == "":
		return errors.New("a name cannot have an empty label")
	case len(label) > maxLabelLength:
		return fmt.Errorf("a label has at most %d characters", maxLabelLength)
	}
	for i := range len(label) {
		if !isLabelByte(label[i]) {
			return fmt.Errorf("a name cannot contain %q", label[i])
		}
	}
	return nil
}

func isLabelByte(c byte) bool {
	return 'a' <= c && c <= 'z' || '0' <= c && c <= '9' || c == '-' || c == '_'
}

func isASCII(text string) bool {
	return !strings.ContainsFunc(text, func(r rune) bool { return r >= utf8.RuneSelf })
}

// NameFromDNS converts a name in DNS presentation format. It cannot fail: the
// wire allows any byte in a label, and such a name must be judged too.
func NameFromDNS(text string) Name {
	plain := strings.ToLower(strings.TrimSuffix(text, "."))
	if isASCII(text) && !strings.ContainsFunc(plain, func(r rune) bool { return r != '.' && !isLabelByte(byte(r)) }) {
		return Name(plain)
	}
	labels := unescapeLabels(text)
	for i, label := range labels {
		labels[i] = canonicalLabel(label)
	}
	return Name(strings.Join(labels, "."))
}

func unescapeLabels(text string) (labels []string) {
	var label []byte
	for i := 0; i < len(text); i++ {
		c := text[i]
		if c == '.' {
			labels, label = append(labels, string(label)), label[:0]
			continue
		}
		if c == '\\' && i+1 < len(text) {
			if code, err := strconv.ParseUint(text[i+1:min(i+4, len(text))], 10, 8); err == nil && i+3 < len(text) {
				c, i = byte(code), i+3
			} else {
				c, i = text[i+1], i+1
			}
		}
		label = append(label, c)
	}
	if len(label) > 0 {
		labels = append(labels, string(label))
	}
	return labels
}

func canonicalLabel(label string) string {
	if !isASCII(label) && utf8.ValidString(label) {
		if ascii, err := punycode.ToASCII(label); err == nil && checkLabel(ascii) == nil {
			return ascii
		}
	}
	var out []byte
	for _, c := range []byte(label) {
		if 'A' <= c && c <= 'Z' {
			c += 'a' - 'A'
		}
		if isLabelByte(c) {
			out = append(out, c)
		} else {
			out = fmt.Appendf(out, `\%03d`, c)
		}
	}
	return string(out)
}

// FQDN returns the name with its final dot.
func (n Name) FQDN() string { return string(n) + "." }

// Below reports whether n lies under parent, at any depth.
func (n Name) Below(parent Name) bool {
	cut := len(n) - len(parent) - 1
	return cut > 0 && n[cut] == '.' && n[cut+1:] == parent
}

// parents yields the names above n, nearest first.
func (n Name) parents() iter.Seq[Name] {
	return func(yield func(Name) bool) {
		for i := range len(n) {
			if n[i] == '.' && !yield(n[i+1:]) {
				return
			}
		}
	}
}

// Pattern matches one name or, as a wildcard, every name below it. Unless the pattern is
// a wildcard, the first label of Name may hold one "*", which matches any number of
// characters within that label.
type Pattern struct {
	Name     Name
	Wildcard bool
}

// ParsePattern reads "a.test", "*.a.test" or "www*.a.test".
func ParsePattern(text string) (Pattern, error) {
	rest, wildcard := strings.CutPrefix(text, "*.")
	if strings.Contains(rest, "*") {
		return parseStarPattern(text)
	}
	name, err := ParseName(rest)
	return Pattern{Name: name, Wildcard: wildcard}, err
}

func (p Pattern) String() string {
	if p.Wildcard {
		return "*." + string(p.Name)
	}
	return string(p.Name)
}

// Covers reports whether p matches every name that other matches.
func (p Pattern) Covers(other Pattern) bool {
	if !p.HasStar() {
		return p == other || p.Wildcard && other.Name.Below(p.Name)
	}
	var index nameIndex
	index.add(p, 0)
	_, covered := index.covering(other)
	return covered
}

// nameIndex finds the first of many patterns that matches a name, at a cost
// that depends on the name's depth alone.
type nameIndex struct {
	exact, wildcard map[Name]uint32
	stars           starShapes // of the patterns in exact
}

// add records a pattern with its rank, which is its position in the list of rules.
// Patterns must be added in the order of their ranks.
func (x *nameIndex) add(p Pattern, rank uint32) {
	x.stars.add(p)
	table := &x.exact
	if p.Wildcard {
		table = &x.wildcard
	}
	if *table == nil {
		*table = map[Name]uint32{}
	}
	if _, known := (*table)[p.Name]; !known {
		(*table)[p.Name] = rank
	}
}

// covering returns the lowest rank among the patterns that match every name that p matches.
func (x *nameIndex) covering(p Pattern) (rank uint32, found bool) {
	if p.Wildcard {
		rank, found = x.wildcard[p.Name]
	} else {
		rank, found = x.exact[p.Name]
		for candidate := range x.stars.candidates(p.Name) {
			if r, ok := x.exact[candidate]; ok && (!found || r < rank) {
				rank, found = r, true
			}
		}
	}
	if len(x.wildcard) == 0 {
		return rank, found
	}
	for parent := range p.Name.parents() {
		if r, ok := x.wildcard[parent]; ok && (!found || r < rank) {
			rank, found = r, true
		}
	}
	return rank, found
}

// all yields each distinct pattern with its rank, in no order.
func (x *nameIndex) all() iter.Seq2[Pattern, uint32] {
	return func(yield func(Pattern, uint32) bool) {
		for wildcard, table := range map[bool]map[Name]uint32{false: x.exact, true: x.wildcard} {
			for name, rank := range table {
				if !yield(Pattern{name, wildcard}, rank) {
					return
				}
			}
		}
	}
}

func (x *nameIndex) len() int { return len(x.exact) + len(x.wildcard) }
