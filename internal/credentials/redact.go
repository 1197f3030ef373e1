package credentials

import (
	"bytes"
	"encoding/json"
	"fmt"
	"net/http"
	"slices"
	"strings"
)

// Redactor hides secrets in a reply. The zero value hides nothing.
type Redactor struct {
	secrets []*matcher
	removed []string // the headers that a resolver gave
}

// Format keeps the secrets out of any message that the redactor is printed into.
func (Redactor) Format(out fmt.State, _ rune) { fmt.Fprint(out, "redactor") }

// Redactor hides every bound value of the vault. The vault may be nil.
func (v *Vault) Redactor() Redactor {
	if v == nil {
		return Redactor{}
	}
	return Redactor{secrets: []*matcher{v.secrets}}
}

// maxFormsBytes bounds the forms of a vault's values. Those of one value can be twenty times its size.
const maxFormsBytes = 4 << 20

func boundSecrets(bindings []*binding) (*matcher, error) {
	// Many bindings may use one value, whose forms must not be made again for each.
	values := map[injectedHeader]bool{}
	var texts []string
	for _, b := range bindings {
		for _, header := range b.headers {
			values[injectedHeader{prefix: header.prefix, value: header.value}] = true
			values[injectedHeader{value: header.value}] = true
		}
		for _, substituter := range b.substitutions {
			for placeholder, value := range substituter.values {
				values[injectedHeader{value: value}] = true
				texts = append(texts, placeholder)
			}
		}
	}
	size := 0
	for each := range values {
		forms := []string{each.prefix + each.value.Reveal()}
		if each.prefix == "" {
			forms = formsOf(each.value.Reveal())
		}
		size += totalLength(forms)
		if size > maxFormsBytes {
			return nil, fmt.Errorf("credentials: the bound values and their encodings have more than %d bytes", maxFormsBytes)
		}
		texts = append(texts, forms...)
	}
	return newMatcher(texts), nil
}

func totalLength(texts []string) (length int) {
	for _, text := range texts {
		length += len(text)
	}
	return length
}

// formsOf lists the ways in which an origin commonly writes a value back.
func formsOf(value string) []string {
	inURL, inForm, inJSON := encodeURL(value), encodeForm(value), encodeJSON(value)
	quoted, _ := json.Marshal(value) // a string always marshals
	forms := []string{
		value, strings.TrimSpace(value), // HTTP trims a header's value
		inURL, recaseHex(inURL, "%", 2, bytes.ToLower),
		inForm, recaseHex(inForm, "%", 2, bytes.ToLower),
		inJSON, recaseHex(inJSON, `\u`, 4, bytes.ToUpper), string(quoted[1 : len(quoted)-1]),
	}
	slices.Sort(forms)
	return slices.Compact(forms)
}

// recaseHex changes the case of the digits in each escape of an encoded text.
func recaseHex(encoded, escape string, digits int, recase func([]byte) []byte) string {
	out := []byte(encoded)
	for at := 0; at < len(out); at++ {
		if strings.HasPrefix(encoded[at:], escape) {
			hex := out[at+len(escape):][:digits]
			copy(hex, recase(hex))
		} else if out[at] == '\\' {
			at++ // the escaped character starts no escape
		}
	}
	return string(out)
}

// Header redacts the headers or trailers of a reply in place.
func (r Redactor) Header(header http.Header) {
	for _, name := range r.removed {
		header.Del(name)
	}
	for name, values := range header {
		if name == "Content-Length" { // it frames the body, and a short secret may be a number
			continue
		}
		for i, value := range values {
			values[i] = r.Text(value)
		}
	}
}

// Text returns a text with Redacted for each secret.
func (r Redactor) Text(text string) string {
	if !slices.ContainsFunc(r.secrets, func(secrets *matcher) bool { return secrets.occursIn(text) }) {
		return text
	}
	scan := scanner{secrets: r.secrets}
	out, _ := scan.redact(nil, text, 0, true)
	return string(out)
}

// scanner redacts a text that comes in pieces. Secrets that overlap become one Redacted.
// Otherwise a client could have most of a secret shown, by putting before it the start of a
// placeholder that ends in the secret's first character.
type scanner struct {
	secrets []*matcher
	hidden  int // how many of the next bytes belong to a secret that has been found
}

// redact appends the redacted input to out, and returns at least its final keep bytes for the
// next call. Unless the input is the last, it also stops where a secret may have begun.
func (s *scanner) redact(out []byte, input string, keep int, last bool) (_ []byte, rest string) {
	for ; len(input) > keep; input = input[1:] {
		longest := 0
		for _, secrets := range s.secrets {
			length, partial := secrets.match(input)
			if partial && !last {
				return out, input
			}
			longest = max(longest, length)
		}
		if longest > 0 && s.hidden == 0 {
			out = append(out, Redacted...)
		}
		s.hidden = max(s.hidden, longest)
		if s.hidden > 0 {
			s.hidden--
		} else {
			out = append(out, input[0])
		}
	}
	return out, input
}
