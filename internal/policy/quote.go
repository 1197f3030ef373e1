package policy

import (
	"fmt"
	"strconv"
	"unicode"
	"unicode/utf16"
	"unicode/utf8"
)

// Quote makes untrusted text safe for a message: escaped, and truncated if it is long.
func Quote(text string) string {
	const longest = 80
	if len(text) > longest {
		return strconv.Quote(text[:longest]) + "..."
	}
	return strconv.Quote(text)
}

// EscapeJSON makes encoded JSON safe for a terminal, without changing its meaning. JSON
// encoders escape the control characters below the space. They leave DEL, the C1 controls,
// which start escape sequences, and invisible characters such as the bidirectional overrides.
func EscapeJSON(encoded []byte) []byte {
	const del = 0x7f
	escaped := make([]byte, 0, len(encoded))
	for _, r := range string(encoded) {
		if r < del || unicode.IsPrint(r) {
			escaped = utf8.AppendRune(escaped, r)
			continue
		}
		for _, unit := range utf16.AppendRune(nil, r) {
			escaped = fmt.Appendf(escaped, `\u%04x`, unit)
		}
	}
	return escaped
}
