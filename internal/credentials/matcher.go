package credentials

import (
	"slices"
	"strings"
)

// matcher finds which of many texts starts at a position. It takes little
// more memory than the texts, and a binary search for each candidate position.
type matcher struct {
	texts      []string // sorted, with no repeats and none empty
	prefixOf   []int    // for each text, the index of the longest other text that it starts with, or -1
	firstBytes [256]bool
	longest    int
}

func newMatcher(texts []string) *matcher {
	texts = slices.DeleteFunc(texts, func(text string) bool { return text == "" })
	slices.Sort(texts)
	m := &matcher{texts: slices.Clone(slices.Compact(texts))}
	for i, text := range m.texts {
		m.firstBytes[text[0]], m.longest = true, max(m.longest, len(text))
		m.prefixOf = append(m.prefixOf, m.longestFrom(i-1, text))
	}
	return m
}

// longestFrom returns the index of the longest text that input starts with, or -1. at is the last
// text that does not sort after input. Whatever input starts with, that text starts with too.
func (m *matcher) longestFrom(at int, input string) int {
	for at >= 0 && !strings.HasPrefix(input, m.texts[at]) {
		at = m.prefixOf[at]
	}
	return at
}

// match returns the length of the longest text that a non-empty input starts with,
// and whether a longer one could match if the input went on.
func (m *matcher) match(input string) (length int, partial bool) {
	if !m.firstBytes[input[0]] {
		return 0, false
	}
	next, found := slices.BinarySearch(m.texts, input)
	if found {
		next++
	}
	if at := m.longestFrom(next-1, input); at >= 0 {
		length = len(m.texts[at])
	}
	return length, next < len(m.texts) && strings.HasPrefix(m.texts[next], input)
}

func (m *matcher) occursIn(input string) bool {
	for at := range len(input) {
		if length, _ := m.match(input[at:]); length > 0 {
			return true
		}
	}
	return false
}

func (m *matcher) heapBytes() int {
	const perText = 32
	size := len(m.firstBytes)
	for _, text := range m.texts {
		size += perText + len(text) + len(text)/8 // an allocation is rounded up
	}
	return size
}
