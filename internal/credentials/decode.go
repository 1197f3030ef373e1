package credentials

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"strings"
	"unicode/utf8"

	"fastlet-egress/internal/policy"
)

const (
	// MaxDocumentBytes bounds a document, as it is sent and as it is stored.
	MaxDocumentBytes = 1 << 20

	// maxValues bounds the memory of a decoded document, in which "{}" becomes a whole struct.
	maxValues = 1 << 15
)

// decodeStrictly refuses unknown and repeated fields. Unlike those of encoding/json,
// its errors give a field's whole path and never a part of a value.
func decodeStrictly[T any](data []byte, into *T) error {
	var syntax *json.SyntaxError
	switch {
	case len(data) > MaxDocumentBytes:
		return fmt.Errorf("invalid JSON: the document has more than %d bytes", MaxDocumentBytes)
	case !utf8.Valid(data): // encoding/json would change a secret without a word
		return errors.New("invalid JSON: the document is not UTF-8")
	case errors.As(json.Unmarshal(data, new(json.RawMessage)), &syntax):
		return fmt.Errorf("invalid JSON at byte %d", syntax.Offset)
	}
	shape := shapeChecker{decoder: json.NewDecoder(bytes.NewReader(data))}
	shape.decoder.UseNumber()
	if err := shape.value("", reflect.TypeFor[T]()); err != nil {
		return err
	}
	if json.Unmarshal(data, into) != nil {
		return errors.New("invalid JSON")
	}
	return nil
}

// shapeChecker compares valid JSON with a Go type.
type shapeChecker struct {
	decoder *json.Decoder
	values  int
}

func (c *shapeChecker) value(path string, want reflect.Type) error {
	c.values++
	if c.values > maxValues {
		return fmt.Errorf("%s: a document has at most %d values", path, maxValues)
	}
	token, _ := c.decoder.Token()
	if token == nil && path != "" {
		return nil
	}
	mismatch := func(kind string) error { return fmt.Errorf("%s: want %s", cmp.Or(path, "document"), kind) }
	switch {
	case want.Kind() == reflect.String || want == reflect.TypeFor[Secret]():
		if _, ok := token.(string); !ok {
			return mismatch("a string")
		}
	case want.Kind() == reflect.Slice:
		if token != json.Delim('[') {
			return mismatch("a list")
		}
		return c.items(path, want.Elem())
	case want.Kind() == reflect.Struct || want.Kind() == reflect.Map:
		if token != json.Delim('{') {
			return mismatch("an object")
		}
		return c.fields(path, want)
	default:
		number, _ := token.(json.Number)
		if _, err := number.Int64(); err != nil {
			return mismatch("a whole number")
		}
	}
	return nil
}

func (c *shapeChecker) items(path string, want reflect.Type) error {
	for i := 0; c.decoder.More(); i++ {
		if err := c.value(item(path, i), want); err != nil {
			return err
		}
	}
	_, err := c.decoder.Token()
	return err
}

// fields matches names in any case, as encoding/json and OpenSandbox do.
func (c *shapeChecker) fields(path string, want reflect.Type) error {
	if path != "" {
		path += "."
	}
	seen := map[string]bool{}
	for c.decoder.More() {
		token, _ := c.decoder.Token()
		key, _ := token.(string)
		name, fieldType := jsonField(want, key)
		switch {
		case fieldType == nil:
			return fmt.Errorf("%s%s: unknown field", path, strings.Trim(policy.Quote(key), `"`))
		case seen[name]:
			return fmt.Errorf("%s%s: given twice", path, name)
		}
		seen[name] = true
		if err := c.value(path+name, fieldType); err != nil {
			return err
		}
	}
	_, err := c.decoder.Token()
	return err
}

func jsonField(of reflect.Type, key string) (string, reflect.Type) {
	if of.Kind() == reflect.Map {
		return strings.ToLower(key), of.Elem()
	}
	for field := range of.Fields() {
		if name, _, _ := strings.Cut(field.Tag.Get("json"), ","); strings.EqualFold(name, key) {
			return name, field.Type
		}
	}
	return "", nil
}

func item(path string, index int) string { return fmt.Sprintf("%s[%d]", path, index) }
