package policy

import (
	"errors"
	"fmt"
	"iter"
	"slices"
	"strings"

	"golang.org/x/net/publicsuffix"
)

var errStarPlace = errors.New(`a wildcard is written "*.name", or as one "*" inside the first label`)

// parseStarPattern reads a pattern such as "results*.blob.test".
func parseStarPattern(text string) (Pattern, error) {
	label, rest, _ := strings.Cut(text, ".")
	star := strings.IndexByte(label, '*')
	if star < 0 || rest == "" || strings.Count(text, "*") > 1 {
		return Pattern{}, errStarPlace
	}
	if !isASCII(label) {
		// Punycode reorders a label's characters, so its parts cannot be matched.
		return Pattern{}, errors.New(`a label with a wildcard "*" can hold only ASCII`)
	}
	// A letter in the star's place lets ParseName check and normalise all the rest.
	name, err := ParseName(label[:star] + "x" + text[star+1:])
	if err != nil {
		return Pattern{}, err
	}
	pattern := Pattern{Name: name[:star] + "*" + name[star+1:]}
	if parent, isSuffix, icann := pattern.publicSuffix(); isSuffix && icann {
		return Pattern{}, fmt.Errorf(`this wildcard would match other people's domains under %s; for the names below a domain, write "*.domain"`, parent)
	}
	return pattern, nil
}

// HasStar reports whether the pattern has a "*" inside its first label.
func (p Pattern) HasStar() bool { return strings.IndexByte(string(p.Name), '*') >= 0 }

// publicSuffix returns what follows the first label, and says whether the Public Suffix
// List lets anyone register names there.
func (p Pattern) publicSuffix() (parent string, isSuffix, icann bool) {
	_, parent, _ = strings.Cut(string(p.Name), ".")
	// Asking about a child also finds list entries such as "*.ck".
	suffix, icann := publicsuffix.PublicSuffix("x." + parent)
	// A top-level domain that is not on the list, such as "internal", is reported as a private suffix.
	listed := icann || strings.Contains(suffix, ".")
	return parent, listed && len(suffix) >= len(parent), icann
}

// Warning says why a valid pattern may match more than was meant. It is usually empty.
func (p Pattern) Warning() string {
	if !p.HasStar() {
		return ""
	}
	parent, isSuffix, _ := p.publicSuffix()
	if !isSuffix {
		return ""
	}
	return fmt.Sprintf("%s can match a stranger's host, because anyone can take a name under %s", p, parent)
}

// starShapes lets a table of exact names also hold patterns with a star inside the first
// label. It records how many characters stand before and after each star. A lookup puts
// a star into the name in each of those ways, so its cost does not grow with the number
// of patterns. The zero value is empty.
type starShapes []starShape

type starShape struct{ before, after int }

// add records a pattern's shape, if the pattern has a star.
func (s *starShapes) add(p Pattern) {
	if !p.HasStar() {
		return
	}
	label, _, _ := strings.Cut(string(p.Name), ".")
	before, after, _ := strings.Cut(label, "*")
	if shape := (starShape{len(before), len(after)}); !slices.Contains(*s, shape) {
		*s = append(*s, shape)
	}
}

// candidates yields the Name of every pattern of a recorded shape that would match name.
func (s starShapes) candidates(name Name) iter.Seq[Name] {
	return func(yield func(Name) bool) {
		if len(s) == 0 {
			return
		}
		labelEnd := strings.IndexByte(string(name), '.')
		// The digits of a \DDD escape are not characters of the label.
		lastEscapeEnd := 0
		if escape := strings.LastIndexByte(string(name[:max(labelEnd, 0)]), '\\'); escape >= 0 {
			lastEscapeEnd = escape + len(`\DDD`)
		}
		for _, shape := range s {
			starEnd := labelEnd - shape.after
			if starEnd >= max(shape.before, lastEscapeEnd) && !yield(name[:shape.before]+"*"+name[starEnd:]) {
				return
			}
		}
	}
}
