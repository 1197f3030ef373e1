package policy

import "encoding/json"

// inertRule is an allow rule whose target is invalid. It stays in the policy's text and
// matches nothing. OpenSandbox accepts such rules, and where a policy arrives with nobody
// to read an error, refusing it would leave a sandbox that never starts. An invalid deny
// is never inert, because ignoring it would open what it was meant to close.
type inertRule struct {
	target string
	err    error // names the place and the cause
}

// ParseLenient is Parse, except that an allow rule with an invalid target is kept. Such a
// rule matches nothing, and Evaluator.Warnings reports it.
func ParseLenient(data []byte) (*Policy, error) { return parse(data, true) }

// ParseFieldLenient is to ParseField what ParseLenient is to Parse.
func ParseFieldLenient(raw json.RawMessage) (*Policy, error) {
	if err := checkField(raw); err != nil {
		return nil, err
	}
	return ParseLenient(raw)
}

// CheckReplaces returns the error for the first invalid target that p has and current
// lacks. A client can thus put back a policy that it has read, but cannot add a mistake.
// current may be nil.
func (p *Policy) CheckReplaces(current *Policy) error {
	known := map[string]bool{}
	if current != nil {
		for _, r := range current.inert {
			known[r.target] = true
		}
	}
	for _, r := range p.inert {
		if !known[r.target] {
			return r.err
		}
	}
	return nil
}

// InvalidTargets returns an error for each allow rule that was kept with an invalid target.
func (p *Policy) InvalidTargets() []error {
	errs := make([]error, len(p.inert))
	for i, r := range p.inert {
		errs[i] = r.err
	}
	return errs
}

// invalidTarget takes the error for a rule's target. It keeps the rule as an inert rule
// if it may, and otherwise returns the error.
func (p *Policy) invalidTarget(allow bool, target string, err error) error {
	if !allow || !p.lenient {
		return err
	}
	p.inert = append(p.inert, inertRule{target, err})
	return nil
}
