package policy

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"strings"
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

// Fields says whether DecodeJSON accepts unknown fields.
type Fields bool

// AnyFields ignores an unknown field, and KnownFields makes it an error.
const (
	AnyFields   Fields = false
	KnownFields Fields = true
)

// DecodeJSON decodes a JSON document that a user wrote. Unlike those of
// encoding/json, its errors name the field or the line, and never a Go type.
func DecodeJSON[T any](data []byte, into *T, fields Fields) error {
	data = bytes.TrimPrefix(data, []byte("\ufeff"))
	decoder := json.NewDecoder(bytes.NewReader(data))
	if fields == KnownFields {
		decoder.DisallowUnknownFields()
	}
	err := decoder.Decode(into)
	if err == nil && len(bytes.TrimSpace(data[decoder.InputOffset():])) == 0 {
		return nil
	}
	if len(bytes.TrimSpace(data)) == 0 {
		return errors.New("the document is empty")
	}
	if syntax := CheckJSON(data); syntax != nil {
		return syntax
	}
	if err == nil {
		return errors.New("there is more after the document")
	}
	if mismatch := (*json.UnmarshalTypeError)(nil); errors.As(err, &mismatch) {
		return fmt.Errorf("%s: want %s, got %s", cmp.Or(mismatch.Field, "document"), describeKind(mismatch.Type.Kind()), Quote(mismatch.Value))
	}
	if name, unknown := strings.CutPrefix(err.Error(), "json: unknown field "); unknown {
		return fmt.Errorf("%s: unknown field", strings.Trim(Quote(strings.Trim(name, `"`)), `"`))
	}
	return err
}

func describeKind(kind reflect.Kind) string {
	switch kind {
	case reflect.String:
		return "a string"
	case reflect.Bool:
		return "true or false"
	case reflect.Slice:
		return "a list"
	case reflect.Struct, reflect.Map:
		return "an object"
	}
	return "a whole number that is not negative"
}

// ParseSwitch reads true and false in the spellings that OpenSandbox takes. Blank is false.
func ParseSwitch(text string) (bool, error) {
	switch strings.ToLower(strings.TrimSpace(text)) {
	case "1", "true", "yes", "y", "on":
		return true, nil
	case "", "0", "false", "no", "n", "off":
		return false, nil
	}
	return false, fmt.Errorf("%s: want true or false", Quote(text))
}
