package commands

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"

	"fastlet-egress/cmd/egress/commands/lint"
	"fastlet-egress/internal/policy"
	"fastlet-egress/overlay"
)

// policyFile is a policy with the revision that it was read at, if that is known. It is also the body of a PUT.
type policyFile struct {
	Policy   json.RawMessage `json:"policy"`
	Expected *uint64         `json:"expectedRevision,omitempty"`
}

// readPolicyFile reads a policy, alone or as the field "policy" of what a command or the API has printed.
func readPolicyFile(path string, stdin io.Reader) (file policyFile, err error) {
	data, err := lint.Read(path, lint.Options{Stdin: stdin, Room: roomToParse()})
	if err != nil {
		return file, err
	}
	if path == lint.Stdin {
		path = "standard input"
	}
	text, err := overlay.DecodeText(data)
	if err != nil {
		return file, fmt.Errorf("%s: %w", path, err)
	}
	if len(bytes.TrimSpace(text)) == 0 {
		// This is what a failed command leaves in a pipe or a redirection.
		return file, fmt.Errorf("%s is empty; to deny everything, write {}", path)
	}
	var wrapped struct {
		policyFile
		Revision *uint64 `json:"revision"`
	}
	file.Policy = text
	err = json.Unmarshal(text, &wrapped) // if it is no such object, the policy's parser says what is wrong
	if wrapped.Policy != nil {
		if wrongType, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
			field := strings.TrimPrefix(wrongType.Field, "policyFile.")
			return file, fmt.Errorf("%s: %s: want a whole number, got %s", path, field, wrongType.Value)
		}
		file = policyFile{wrapped.Policy, cmp.Or(wrapped.Expected, wrapped.Revision)}
	}
	if _, err := policy.ParseLenient(file.Policy); err != nil {
		return file, fmt.Errorf("%s: %w", path, err)
	}
	return file, nil
}

// printPolicy gives each rule one line, which makes it easy to strike out.
func printPolicy(out *output, text json.RawMessage) error {
	var p struct {
		DefaultAction policy.Action     `json:"defaultAction"`
		Egress        []json.RawMessage `json:"egress"`
	}
	if err := json.Unmarshal(text, &p); err != nil {
		return fmt.Errorf("reading the policy: %w", err)
	}
	if p.DefaultAction == "" {
		return out.encode(text) // in the other dialects, indenting gives each entry a line
	}
	out.linef("{")
	out.linef(`  "defaultAction": %q,`, p.DefaultAction)
	out.linef(`  "egress": [`)
	for i, rule := range p.Egress {
		if i < len(p.Egress)-1 {
			rule = append(rule, ',')
		}
		out.write("    " + string(policy.EscapeJSON(rule)) + "\n")
	}
	out.linef("  ]")
	out.linef("}")
	return nil
}

// diffPolicies lists the fields and list items that only one of two policies has. before may be nil.
func diffPolicies(before, after json.RawMessage) (removed, added []string, err error) {
	old, err := policyLines(before)
	if err != nil {
		return nil, nil, err
	}
	next, err := policyLines(after)
	return missingFrom(next, old), missingFrom(old, next), err
}

func missingFrom(have, lines []string) (missing []string) {
	counts := map[string]int{}
	for _, line := range have {
		counts[line]++
	}
	for _, line := range lines {
		counts[line]--
		if counts[line] < 0 {
			missing = append(missing, line)
		}
	}
	return missing
}

func policyLines(text json.RawMessage) (lines []string, err error) {
	if text == nil {
		return nil, nil
	}
	var fields map[string]json.RawMessage
	if err := json.Unmarshal(text, &fields); err != nil {
		return nil, fmt.Errorf("reading the policy: %w", err)
	}
	for _, name := range slices.Sorted(maps.Keys(fields)) {
		var items []json.RawMessage
		if json.Unmarshal(fields[name], &items) != nil {
			items = []json.RawMessage{fields[name]}
		}
		for _, item := range items {
			lines = append(lines, fmt.Sprintf("%s: %s", name, item))
		}
	}
	return lines, nil
}
