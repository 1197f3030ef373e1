package policy

import (
	_ "embed"
	"strings"

	"golang.org/x/net/publicsuffix"
)

// suffixParents lists, one a line, the domains that are no public suffix but have one below them, such as
// amazonaws.com. Package publicsuffix cannot be asked that. A test derives the file from that package's list.
//
//go:embed suffixparents.txt
var suffixParents string

// HasStrangersBelow reports whether the Public Suffix List lets anyone take a name somewhere below n.
// A wildcard for n would then match hosts that n's owner does not control.
func (n Name) HasStrangersBelow() bool {
	// Asking about a child also finds list entries such as "*.ck".
	suffix, _ := publicsuffix.PublicSuffix("x." + string(n))
	return len(suffix) >= len(n) || strings.Contains(suffixParents, "\n"+string(n)+"\n")
}

// IsRegistry reports whether n is a top-level domain, or a registry's suffix such as co.uk.
func (n Name) IsRegistry() bool {
	suffix, icann := publicsuffix.PublicSuffix(string(n))
	return suffix == string(n) && (icann || !strings.Contains(suffix, "."))
}
