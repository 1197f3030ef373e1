package policy

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
)

// MaxSize bounds the text of a policy that travels inside another document.
const MaxSize = 64 << 10

// ParseField parses a policy that is a required field of another JSON document.
func ParseField(raw json.RawMessage) (*Policy, error) {
	if err := checkField(raw); err != nil {
		return nil, err
	}
	return Parse(raw)
}

func checkField(raw json.RawMessage) error {
	switch {
	case len(raw) == 0 || string(raw) == "null":
		return errors.New("required")
	case raw[0] != '{':
		return errors.New("want an object")
	case len(raw) > MaxSize:
		// The limit applies to the policy as it is stored, which is without indentation.
		var compact bytes.Buffer
		if err := json.Compact(&compact, raw); err != nil || compact.Len() > MaxSize {
			return fmt.Errorf("a policy has at most %d bytes, got %d", MaxSize, len(raw))
		}
	}
	return nil
}
