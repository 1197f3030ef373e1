package lint

import (
	"bytes"
	"cmp"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"

	"go.yaml.in/yaml/v4"

	"fastlet-egress/internal/policy"
	"fastlet-egress/overlay"
)

const (
	// maxConfigMapSize is Kubernetes' limit on the values of one ConfigMap.
	maxConfigMapSize = 1 << 20

	// maxManifestSize bounds the parser's tree, which is many times the text.
	maxManifestSize = 16 << 20
)

type metadata struct {
	Name      string `yaml:"name" json:"name"`
	Namespace string `yaml:"namespace" json:"namespace,omitempty"`
}

// block is the position of a key's value in a manifest.
type block struct {
	line    int
	literal bool // written after "|", so that its lines are the manifest's
}

func (b block) lineOf(line int) int {
	if b.literal {
		return b.line + line
	}
	return b.line
}

// object is a YAML mapping. Its values stay nodes, which know their line numbers.
type object map[string]yaml.Node

func (o object) text(field string) string { return o[field].Value }

// configMap is one document's part of a revision.
type configMap struct {
	metadata
	fields object
	data   [2]object // data, then binaryData
}

// holdsRules reports whether the ConfigMap has a rule key. A misspelt key counts too,
// so that it gets its warning.
func (c configMap) holdsRules() bool {
	for _, values := range c.data {
		for key := range values {
			if first, _, _ := strings.Cut(strings.ToLower(key), "."); overlay.IsKey(key) || slices.Contains([]string{"deny", "allow", "reachable", "leasable"}, first) {
				return true
			}
		}
	}
	return false
}

// readManifest merges the ConfigMaps that hold rules, as the daemon does those it watches.
func (r *Result) readManifest(data []byte) overlay.Files {
	found := r.readDocuments(data)
	if slices.ContainsFunc(found, configMap.holdsRules) {
		found = slices.DeleteFunc(found, func(c configMap) bool { return !c.holdsRules() })
	}
	if len(found) == 0 && len(r.Errors) == 0 {
		r.fail(r.name(), 0, "no document here has kind: ConfigMap%s", pasteHint(data))
	}
	if len(found) == 0 || len(r.Errors) > 0 {
		return nil
	}
	r.metadata = found[0].metadata
	files := overlay.Files{}
	for _, c := range found {
		r.merge(files, c)
	}
	if len(files) == 0 && len(r.Errors) == 0 {
		files[overlay.KeyDeny] = nil // an empty ConfigMap is a valid revision
	}
	return files
}

func (r *Result) readDocuments(data []byte) (found []configMap) {
	if len(data) > maxManifestSize {
		r.fail(r.name(), 0, "a manifest has at most %d MiB", maxManifestSize>>20)
		return nil
	}
	text, err := overlay.DecodeText(data)
	documents := yaml.NewDecoder(bytes.NewReader(text))
	for err == nil {
		var document yaml.Node
		if err = documents.Decode(&document); err == nil {
			found, err = appendConfigMaps(found, &document, true)
		}
	}
	if !errors.Is(err, io.EOF) {
		r.fail(r.name(), 0, "%s%s", strings.Join(strings.Fields(err.Error()), " "), yamlHint(text))
	}
	return found
}

// yamlHint names the usual causes of a YAML syntax error, which are hard to see in an editor.
func yamlHint(text []byte) string {
	switch {
	case bytes.Contains(text, []byte("\n\t")):
		return "; YAML is indented with spaces, not tabs"
	case bytes.Contains(text, []byte("{{")):
		return "; if this is a template, render it first"
	}
	return pasteHint(text)
}

// appendConfigMaps also looks into a List, which is how kubectl prints several.
func appendConfigMaps(found []configMap, node *yaml.Node, mayBeList bool) ([]configMap, error) {
	var c configMap
	if err := node.Decode(&c.fields); err != nil {
		return found, err
	}
	switch kind := c.fields.text("kind"); {
	case kind == "ConfigMap":
		err := errors.Join(c.fields.decode("metadata", &c.metadata), c.fields.decode("data", &c.data[0]), c.fields.decode("binaryData", &c.data[1]))
		return append(found, c), err
	case mayBeList && (kind == "List" || kind == "ConfigMapList"):
		var err error
		for _, item := range c.fields["items"].Content {
			if found, err = appendConfigMaps(found, item, false); err != nil {
				return found, err
			}
		}
	case c.fields.decode("data", &c.data[0]) == nil && c.holdsRules():
		return found, fmt.Errorf("line %d: rules need kind: ConfigMap, and this document has %s", node.Line, policy.Quote(kind))
	}
	return found, nil
}

func (o object) decode(field string, into any) error {
	if node, present := o[field]; present {
		return node.Decode(into)
	}
	return nil
}

func (r *Result) merge(files overlay.Files, c configMap) {
	for _, field := range slices.Sorted(maps.Keys(c.fields)) {
		if !slices.Contains([]string{"apiVersion", "kind", "metadata", "data", "binaryData", "immutable"}, field) {
			r.fail(r.name(), c.fields[field].Line, "%s is no field of a ConfigMap; rules go under data", policy.Quote(field))
		}
	}
	size := 0
	for i, values := range c.data {
		for _, key := range slices.Sorted(maps.Keys(values)) {
			node := values[key]
			if node.Alias != nil {
				node = *node.Alias
			}
			if _, twice := c.data[0][key]; twice && i > 0 {
				r.fail(r.name(), node.Line, "%s is under both data and binaryData", policy.Quote(key))
				continue
			}
			value, err := valueOf(&node, i > 0)
			if err != nil {
				r.fail(r.name(), node.Line, "%s: %v", policy.Quote(key), err)
				continue
			}
			size += len(value)
			if size > maxConfigMapSize {
				r.fail(r.name(), node.Line, "ConfigMap %s passes the 1 MiB that Kubernetes allows; gzip its feeds, or split it", policy.Quote(c.Name))
				return
			}
			merged := files.Merge(cmp.Or(c.Namespace, "default")+"/"+c.Name, key, value)
			r.blocks[merged] = block{node.Line, i == 0 && node.Style&yaml.LiteralStyle != 0}
			if _, isConfig := configID(key); node.Style&yaml.FoldedStyle != 0 && i == 0 && overlay.IsKey(key) && !isConfig {
				r.warn(merged, 0, `">" joins the lines into one, where a comment swallows the rules after it; write "|"`)
			}
		}
	}
}

func valueOf(node *yaml.Node, binary bool) ([]byte, error) {
	switch tag := node.ShortTag(); {
	case tag == "!!null":
		return nil, nil
	case node.Kind != yaml.ScalarNode:
		return nil, errors.New(`a ConfigMap's value is text, not a list or a map; write "|" and one entry a line`)
	case tag == "!!int" || tag == "!!float" || tag == "!!bool":
		return nil, errors.New("a ConfigMap's value is text; put it in quotes")
	case !binary:
		return []byte(node.Value), nil
	}
	value, err := base64.StdEncoding.DecodeString(node.Value)
	if err != nil {
		return nil, errors.New("binaryData is base64, and this is not")
	}
	return value, nil
}
