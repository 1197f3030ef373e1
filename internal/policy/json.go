package policy

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"
)

// CheckJSON reports a syntax error with its line and column.
func CheckJSON(data []byte) error {
	var syntax *json.SyntaxError
	if err := json.Unmarshal(data, new(json.RawMessage)); !errors.As(err, &syntax) {
		return err
	}
	before := data[:min(int(syntax.Offset), len(data))]
	line := 1 + bytes.Count(before, []byte("\n"))
	column := len(before) - 1 - bytes.LastIndexByte(before, '\n')
	return fmt.Errorf("invalid JSON at line %d, column %d: %w", line, column, syntax)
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

// object is a JSON object whose fields are known and appear once each.
// encoding/json would let a repeated field replace the first without a word,
// and its errors do not say which list item is at fault.
type object struct {
	path   string
	fields map[string]json.RawMessage
}

// readObject needs data to be valid JSON. Field names match in any case, as they do in OpenSandbox.
func readObject(data []byte, path string, known ...string) (object, error) {
	o := object{path: path, fields: map[string]json.RawMessage{}}
	decoder := json.NewDecoder(bytes.NewReader(data))
	if open, _ := decoder.Token(); open != json.Delim('{') {
		if path == "" {
			path = "policy"
		}
		return o, fmt.Errorf("%s: want an object", path)
	}
	for decoder.More() {
		token, _ := decoder.Token()
		key, _ := token.(string)
		at := slices.IndexFunc(known, func(field string) bool { return strings.EqualFold(field, key) })
		if at < 0 {
			return o, o.errorf(strings.Trim(Quote(key), `"`), "unknown field (known: %s)", strings.Join(known, ", "))
		}
		if o.has(known[at]) {
			return o, o.errorf(known[at], "given twice")
		}
		var value json.RawMessage
		if err := decoder.Decode(&value); err != nil {
			return o, o.errorf(known[at], "%w", err)
		}
		o.fields[known[at]] = value
	}
	return o, nil
}

func (o object) has(field string) bool {
	_, present := o.fields[field]
	return present
}

func (o object) errorf(field, format string, args ...any) error {
	if o.path != "" {
		field = o.path + "." + field
	}
	return fmt.Errorf("%s: %w", field, fmt.Errorf(format, args...))
}

// field decodes one field; a missing or null one gives the zero value.
func field[T any](o object, name, want string) (T, error) {
	var value T
	if raw, present := o.fields[name]; present && json.Unmarshal(raw, &value) != nil {
		return value, o.errorf(name, "want %s, got %s", want, Quote(string(raw)))
	}
	return value, nil
}

// stringList decodes a list of strings and trims each.
func stringList(o object, name string) ([]string, error) {
	list, err := field[[]string](o, name, "a list of strings")
	for i := range list {
		list[i] = strings.TrimSpace(list[i])
	}
	return list, err
}
