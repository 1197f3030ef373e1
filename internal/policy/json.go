package policy

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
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
