package credentials

import (
	"fmt"
	"maps"
	"net/url"
	"slices"
	"strings"
	"unicode/utf16"
)

// substituter replaces the placeholders of one binding on one surface.
type substituter struct {
	placeholders *matcher
	values       map[string]Secret // by placeholder
}

func newSubstituter(values map[string]Secret) *substituter {
	return &substituter{newMatcher(slices.Collect(maps.Keys(values))), values}
}

// replace goes through text once, takes the longest placeholder at each position, and never looks
// at a value that it has written. It returns false if the text would grow by more than room.
// A nil substituter replaces nothing.
func (s *substituter) replace(text string, encode func(string) string, room int) (result string, ok bool) {
	if s == nil {
		return text, true
	}
	var out strings.Builder
	encoded := map[string]string{}
	copied := 0
	for at := 0; at < len(text); {
		length, _ := s.placeholders.match(text[at:])
		if length == 0 {
			at++
			continue
		}
		placeholder := text[at : at+length]
		if _, known := encoded[placeholder]; !known {
			encoded[placeholder] = encode(s.values[placeholder].Reveal())
		}
		room -= len(encoded[placeholder]) - length
		if room < 0 {
			return "", false
		}
		out.WriteString(text[copied:at])
		out.WriteString(encoded[placeholder])
		at += length
		copied = at
	}
	if copied == 0 {
		return text, true
	}
	out.WriteString(text[copied:])
	return out.String(), true
}

func encodeRaw(value string) string { return value }

func encodeForm(value string) string { return url.QueryEscape(value) }

// encodeURL escapes all but letters, digits and "-._~".
func encodeURL(value string) string { return strings.ReplaceAll(url.QueryEscape(value), "+", "%20") }

// encodeJSON returns the content of a JSON string, in ASCII.
func encodeJSON(value string) string {
	const special, letters = "\"\\\b\f\n\r\t", `"\bfnrt`
	var out []byte
	for _, r := range value {
		switch at := strings.IndexRune(special, r); {
		case at >= 0:
			out = append(out, '\\', letters[at])
		case ' ' <= r && r <= '~':
			out = append(out, byte(r))
		default:
			for _, unit := range utf16.AppendRune(nil, r) {
				out = fmt.Appendf(out, `\u%04x`, unit)
			}
		}
	}
	return string(out)
}
