package policy

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
)

// maxPortsPerRule bounds the items of "ports". A range is one item.
const maxPortsPerRule = 256

// Document is a policy in OpenSandbox's dialect, in the form that the API returns.
type Document struct {
	Egress        []Rule `json:"egress"`
	DefaultAction Action `json:"defaultAction"`
}

// Rule is one item of a Document.
type Rule struct {
	Action Action      `json:"action"`
	Target string      `json:"target"`
	Ports  []PortRange `json:"ports,omitempty"`
	HTTP   []HTTPEntry `json:"http,omitempty"`
}

// Action is what a rule does.
type Action string

// The actions.
const (
	Allow Action = "allow"
	Deny  Action = "deny"
)

func readOpenSandbox(fields object, p *Policy) error {
	var doc Document
	var err error
	if doc.DefaultAction, err = readAction(fields, "defaultAction"); err != nil {
		return err
	}
	p.defaultAllow = doc.DefaultAction == Allow

	items, err := field[[]json.RawMessage](fields, "egress", "a list of rules")
	if err != nil {
		return err
	}
	if items != nil {
		doc.Egress = make([]Rule, len(items))
	}
	for i, raw := range items {
		if doc.Egress[i], err = readRule(raw, item("egress", i), p); err != nil {
			return err
		}
	}
	p.document, err = json.Marshal(doc)
	return err
}

func readRule(raw json.RawMessage, place Place, p *Policy) (rule Rule, err error) {
	fields, err := readObject(raw, place.String(), "action", "target", "ports", "http")
	if err != nil {
		return rule, err
	}
	if rule.Action, err = readAction(fields, "action"); err != nil {
		return rule, err
	}
	if rule.Ports, err = readPorts(fields); err != nil {
		return rule, err
	}
	if rule.Target, err = field[string](fields, "target", "a string"); err != nil {
		return rule, err
	}

	if rule.HTTP, err = readHTTP(fields); err != nil {
		return rule, err
	}
	if err := p.countRule(place); err != nil {
		return rule, err
	}

	var target Target
	rule.Target = strings.TrimSpace(rule.Target)
	if rule.Target != "" {
		if target, err = parsePolicyTarget(rule.Target); err != nil {
			return rule, p.invalidTarget(rule.Action == Allow, rule.Target, fields.errorf("target", "%w", err))
		}
		if target.IsName() && rule.Action == Deny && len(rule.Ports) > 0 {
			return rule, fields.errorf("ports", "a name is denied as a whole; only an allow rule for a name may have ports")
		}
	} else if len(rule.Ports) == 0 {
		return rule, fields.errorf("target", "a rule needs a target, ports or both")
	}
	switch ports := MergePorts(rule.Ports...); {
	case rule.HTTP == nil:
		p.addRule(place, rule.Action == Allow, target, ports)
	case rule.Action == Allow && target.Pattern.Name != "":
		p.addNameRule(nameRule{pattern: target.Pattern, allow: true, ports: ports, place: place, http: rule.HTTP})
	default:
		return rule, fields.errorf("http", "only an allow rule for a name may have http")
	}
	return rule, nil
}

func readAction(fields object, name string) (Action, error) {
	text, err := field[string](fields, name, `"allow" or "deny"`)
	if err != nil {
		return "", err
	}
	switch action := Action(strings.ToLower(strings.TrimSpace(text))); action {
	case "":
		return Deny, nil
	case Allow, Deny:
		return action, nil
	}
	return "", fields.errorf(name, `want "allow" or "deny", got %s`, Quote(text))
}

func readPorts(fields object) ([]PortRange, error) {
	items, err := field[[]json.RawMessage](fields, "ports", "a list of ports and ranges")
	if err != nil {
		return nil, err
	}
	if len(items) > maxPortsPerRule {
		return nil, fields.errorf("ports", "a rule has at most %d ports or ranges, got %d", maxPortsPerRule, len(items))
	}
	var ports []PortRange
	for i, raw := range items {
		var r PortRange
		err := r.UnmarshalJSON(raw)
		if err == nil && slices.Contains(ports, r) {
			err = fmt.Errorf("%s is given twice", r)
		}
		if err != nil {
			return nil, fields.errorf(fmt.Sprintf("ports[%d]", i), "%w", err)
		}
		ports = append(ports, r)
	}
	return ports, nil
}
