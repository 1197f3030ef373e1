package lab

import "encoding/json"

// Rule is one rule of an OpenSandbox policy.
type Rule struct {
	Action string `json:"action"`
	Target string `json:"target,omitempty"`
	Ports  []int  `json:"ports,omitempty"`
}

// Allow is a rule that allows a name, wildcard, address or CIDR.
func Allow(target string, ports ...int) Rule { return Rule{"allow", target, ports} }

// Deny is a rule that denies one.
func Deny(target string, ports ...int) Rule { return Rule{"deny", target, ports} }

// DefaultDeny writes a policy as JSON. Whatever takes one takes other dialects too.
func DefaultDeny(rules ...Rule) string { return policy("deny", rules) }

// DefaultAllow writes a policy as JSON.
func DefaultAllow(rules ...Rule) string { return policy("allow", rules) }

func policy(defaultAction string, rules []Rule) string {
	text, _ := json.Marshal(struct { // strings and numbers always encode
		DefaultAction string `json:"defaultAction"`
		Egress        []Rule `json:"egress,omitempty"`
	}{defaultAction, rules})
	return string(text)
}
