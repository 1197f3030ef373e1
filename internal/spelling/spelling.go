// Package spelling finds what somebody who mistyped a word may have meant.
package spelling

import (
	"slices"
	"strings"
)

const (
	// MaxSuggestions is the most words that Closest returns.
	MaxSuggestions = 3

	// maxLength bounds the work. No command, flag or UID is longer.
	maxLength = 256

	// minPrefix is the fewest characters that count as the start of a longer word.
	minPrefix = 3
)

// Closest returns the candidates that are most like a word, in alphabetical order, or none if none is close.
// Close are those that begin with the word, and those that are a typo or two away, whatever the case.
func Closest(word string, candidates []string) []string {
	if word == "" || len(word) > maxLength {
		return nil
	}
	word = strings.ToLower(word)
	best := min(2, (len(word)+1)/3) // in a short word, two typos make another word
	var closest []string
	for _, candidate := range candidates {
		lower, edits := strings.ToLower(candidate), 1
		if len(word) < minPrefix || !strings.HasPrefix(lower, word) {
			edits = distance(word, lower[:min(len(lower), maxLength)])
		}
		if edits < best {
			best, closest = edits, nil
		}
		if edits == best {
			closest = append(closest, candidate)
		}
	}
	slices.Sort(closest)
	closest = slices.Compact(closest)
	return closest[:min(len(closest), MaxSuggestions)]
}

// Question returns "; did you mean A or B?", to be added to an error message, or nothing if there are no words.
func Question(words []string) string {
	if len(words) == 0 {
		return ""
	}
	return "; did you mean " + strings.Join(words, " or ") + "?"
}

// distance counts the bytes that must be added, removed, replaced or swapped with a neighbour to turn a into b.
func distance(a, b string) int {
	twoBack, previous, row := make([]int, len(b)+1), make([]int, len(b)+1), make([]int, len(b)+1)
	for j := range previous {
		previous[j] = j
	}
	for i := 1; i <= len(a); i++ {
		row[0] = i
		for j := 1; j <= len(b); j++ {
			replace := previous[j-1]
			if a[i-1] != b[j-1] {
				replace++
			}
			row[j] = min(replace, previous[j]+1, row[j-1]+1)
			if i > 1 && j > 1 && a[i-1] == b[j-2] && a[i-2] == b[j-1] {
				row[j] = min(row[j], twoBack[j-2]+1)
			}
		}
		twoBack, previous, row = previous, row, twoBack
	}
	return previous[len(b)]
}
