package credentials

import (
	"encoding/json"
	"fmt"
	"io"
)

// Redacted stands in for a secret wherever one must not show.
const Redacted = "[REDACTED]"

// Secret is text that prints and marshals as Redacted. The zero value is empty.
type Secret struct {
	// fmt calls no methods on unexported fields, but prints a pointer there as an address.
	text *string
}

// NewSecret wraps a text.
func NewSecret(text string) Secret { return Secret{&text} }

// Reveal returns the text.
func (s Secret) Reveal() string {
	if s.text == nil {
		return ""
	}
	return *s.text
}

func (Secret) String() string { return Redacted }

// Format hides the text under every verb.
func (Secret) Format(out fmt.State, _ rune) { _, _ = io.WriteString(out, Redacted) }

// MarshalJSON hides the text.
func (Secret) MarshalJSON() ([]byte, error) { return json.Marshal(Redacted) }

// UnmarshalJSON reads a string.
func (s *Secret) UnmarshalJSON(data []byte) error {
	s.text = new(string)
	return json.Unmarshal(data, s.text)
}
