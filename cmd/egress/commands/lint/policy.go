package lint

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"unicode/utf8"

	"fastlet-egress/internal/policy"
	"fastlet-egress/overlay"
	"fastlet-egress/subjects/configs"
)

// maxPolicySize is the largest request body that any route accepts: the sidecar's.
const maxPolicySize = 1 << 20

func (r *Result) checkPolicy(data []byte, operator *Result) {
	file := r.name()
	text, err := overlay.DecodeText(data)
	switch {
	case err != nil:
		r.fail(file, 0, "%v", err)
		return
	case len(text) > maxPolicySize:
		r.fail(file, 0, "a policy has at most %d MiB", maxPolicySize>>20)
		return
	case len(bytes.TrimSpace(text)) == 0:
		r.warn(file, 0, "the file is empty, which denies everything")
	case isUTF16(data):
		r.warn(file, 0, "this is UTF-16, and the API takes only UTF-8; convert it before you send it")
	}
	parts := partsOf(text)
	p, err := policy.Parse(text)
	if err != nil {
		r.failPolicy(file, text, parts, err)
		return
	}
	if size := len(p.String()); size > policy.MaxSize {
		r.warn(file, 0, "%d bytes without spacing: only a sidecar takes more than %d", size, policy.MaxSize)
	}
	if id := p.ConfigID(); p.Dialect() == policy.ConfigRef && operator != nil {
		if named := operator.Configs[id]; named != nil {
			p, parts = named, nil
		} else {
			r.warn(file, 0, "sandbox_config_id: the rules have no config.%s.json, so it has to be put through the API", id)
		}
	}
	r.describePolicy(file, p, operator, parts)
	if len(r.Errors) == 0 {
		r.Policy = p
	}
}

func isUTF16(data []byte) bool {
	return bytes.HasPrefix(data, []byte{0xff, 0xfe}) || bytes.HasPrefix(data, []byte{0xfe, 0xff})
}

// failPolicy reports every error of a policy. policy.Parse stops at the first, so each
// field and list item is parsed again as a policy of its own.
func (r *Result) failPolicy(file string, text []byte, parts []part, first error) {
	if syntax := policy.CheckJSON(text); syntax != nil {
		r.fail(file, 0, "%v%s", syntax, syntaxHint(text))
		return
	}
	var messages []string
	for _, p := range parts {
		if _, err := policy.Parse(p.alone); err != nil {
			message := err.Error()
			if field, _, isItem := strings.Cut(p.place, "["); isItem {
				message = strings.Replace(message, field+"[0]", p.place, 1)
			}
			if len(messages) == 0 || messages[len(messages)-1] != message { // an unknown field fails at each item
				r.fail(file, p.line, "%s", message)
				messages = append(messages, message)
			}
		}
	}
	if !slices.Contains(messages, first.Error()) {
		r.fail(file, lineOf(parts, first.Error()), "%v", first)
	}
}

// syntaxHint names the usual reasons for which a file that looks like JSON is not.
func syntaxHint(text []byte) string {
	compact := bytes.Join(bytes.FieldsFunc(text, func(r rune) bool { return strings.ContainsRune(" \t\r\n", r) }), nil)
	switch {
	case isUTF16(text):
		return "; the file is UTF-16, so save it as UTF-8"
	case !utf8.Valid(text):
		return "; save the file as UTF-8"
	case pasteHint(text) != "":
		return pasteHint(text)
	case bytes.Contains(compact, []byte(",]")), bytes.Contains(compact, []byte(",}")):
		return "; JSON allows no comma before a closing bracket"
	case bytes.Contains(compact, []byte("{'")):
		return "; JSON needs double quotes"
	case bytes.Contains(bytes.ReplaceAll(text, []byte("://"), nil), []byte("//")), bytes.Contains(text, []byte("/*")):
		return "; JSON has no comments"
	}
	return ""
}

func pasteHint(text []byte) string {
	switch {
	case bytes.Contains(text, []byte("```")):
		return "; take the ``` lines away"
	case bytes.ContainsAny(text, "“”"):
		return "; the file has curly quotes"
	case bytes.ContainsRune(text, '\u00a0'):
		return "; the file has no-break spaces"
	}
	return ""
}

// part is a field of a policy, or one item of a list.
type part struct {
	place string // "defaultAction", "egress[3]"
	line  int
	alone []byte // a policy that holds nothing else
}

// partsOf splits a policy into parts. It stops at a syntax error, which policy.Parse reports.
func partsOf(text []byte) (parts []part) {
	decoder := json.NewDecoder(bytes.NewReader(text))
	line, counted := 1, 0
	add := func(place string, end int, value json.RawMessage, alone string) {
		start := end - len(value)
		line += bytes.Count(text[counted:start], []byte("\n"))
		counted = start
		parts = append(parts, part{place, line, []byte(alone)})
	}
	if open, _ := decoder.Token(); open != json.Delim('{') {
		return nil
	}
	for decoder.More() {
		token, _ := decoder.Token()
		field, _ := token.(string)
		var value json.RawMessage
		if decoder.Decode(&value) != nil {
			break
		}
		key, _ := json.Marshal(field)
		end, items := int(decoder.InputOffset()), json.NewDecoder(bytes.NewReader(value))
		if open, _ := items.Token(); open != json.Delim('[') || !items.More() {
			add(field, end, value, fmt.Sprintf("{%s:%s}", key, value))
			continue
		}
		for i := 0; items.More(); i++ {
			var item json.RawMessage
			if items.Decode(&item) != nil {
				break
			}
			add(fmt.Sprintf("%s[%d]", strings.ToLower(field), i), end-len(value)+int(items.InputOffset()), item, fmt.Sprintf("{%s:[%s]}", key, item))
		}
	}
	return parts
}

// lineOf returns the line of the part whose place a message starts with, or 0.
func lineOf(parts []part, message string) int {
	place := message[:max(0, strings.IndexAny(message, ".: "))]
	for _, p := range parts {
		if strings.EqualFold(p.place, place) {
			return p.line
		}
	}
	return 0
}

// checkConfig takes the id from the document if the file's name has none.
func (r *Result) checkConfig(key, id string, data []byte) *policy.Policy {
	if id == "" {
		var document struct{ ID string }
		_ = json.Unmarshal(bytes.TrimPrefix(data, []byte("\ufeff")), &document) // configs.Parse says what is wrong
		id = cmp.Or(document.ID, "unnamed")
	}
	config, err := configs.Parse(id, data)
	if err == nil {
		return config.Policy()
	}
	hint := ""
	if policy.CheckJSON(bytes.TrimPrefix(data, []byte("\ufeff"))) != nil {
		hint = syntaxHint(data)
	}
	r.fail(key, 0, "%v%s", err, hint)
	return nil
}

func (r *Result) describePolicy(file string, p *policy.Policy, operator *Result, parts []part) {
	count := PolicyCount{file, p.Dialect().String(), policy.Deny, p.Len()}
	if p.DefaultAllow() {
		count.Default = policy.Allow
	}
	r.Policies = append(r.Policies, count)

	rules := policy.Evaluator{Pod: &policy.Pod{}, Overlay: &policy.Overlay{}, Policy: p}
	if operator != nil {
		rules.Overlay = operator.Overlay
	}
	// A forbidden DNS server is an error only against --rules. Without --rules, the real
	// rules may allow the server, and the daemon loads a revision whatever its configs say.
	if err := rules.CheckServers(); err != nil && operator != nil && operator != r {
		r.fail(file, lineOf(parts, err.Error()), "%v", err)
	} else if err != nil {
		r.warn(file, lineOf(parts, err.Error()), "%v; a binding fails while that is so", err)
	}
	if err := rules.CheckHTTPPorts(); err != nil {
		r.warn(file, lineOf(parts, err.Error()), "%v; the policy is refused unless MITMPROXY_EXTRA_PORTS has those", err)
	}
	for _, advice := range adviseOnPolicy(rules, operator != r) {
		if len(r.Warnings) >= overlay.MaxProblems {
			parts = nil // the warning will only be counted, so its line is not needed
		}
		r.warn(file, lineOf(parts, advice), "%s", advice)
	}
}
