package policy

import (
	"errors"
	"fmt"
	"strings"
)

// Amendment asks for one target to be allowed or denied, and for all else to stay as it is.
type Amendment struct {
	Action Action
	Target Target
	Ports  Ports // TCP; empty means all traffic
}

// ParseAmendment reads TARGET, TARGET:PORT or TARGET:LOW-HIGH. An IPv6 target stands in brackets before a port.
func ParseAmendment(action Action, text string) (a Amendment, err error) {
	if action != Allow && action != Deny {
		return a, fmt.Errorf(`action: want "allow" or "deny", got %s`, Quote(string(action)))
	}
	a.Action = action
	host, ports, hasPorts := splitPorts(strings.TrimSpace(text))
	if a.Target, err = parsePolicyTarget(host); err != nil {
		return a, fmt.Errorf("target: %w", err)
	}
	if !hasPorts {
		return a, nil
	}
	portRange, err := ParsePortRange(ports)
	if err != nil {
		return a, fmt.Errorf("target: %w", err)
	}
	a.Ports = Ports{portRange}
	return a, nil
}

func splitPorts(text string) (host, ports string, found bool) {
	if inside, bracketed := strings.CutPrefix(text, "["); bracketed {
		if host, ports, found = strings.Cut(inside, "]:"); found {
			return host, ports, true
		}
		return strings.TrimSuffix(inside, "]"), "", false
	}
	if strings.Count(text, ":") != 1 || strings.Contains(text, "://") {
		return text, "", false
	}
	return strings.Cut(text, ":")
}

// Destination is the text that ParseAmendment reads.
func (a Amendment) Destination() string {
	switch target := a.Target.String(); {
	case len(a.Ports) == 0:
		return target
	case strings.Contains(target, ":"):
		return fmt.Sprintf("[%s]:%s", target, a.Ports)
	default:
		return fmt.Sprintf("%s:%s", target, a.Ports)
	}
}

// Rule is the amendment as a rule of OpenSandbox's dialect.
func (a Amendment) Rule() Rule {
	return Rule{Action: a.Action, Target: a.Target.String(), Ports: a.Ports}
}

// ErrInexact is the cause when a policy cannot be amended without changing more than was asked.
var ErrInexact = errors.New("the policy cannot say exactly that")

func inexact(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrInexact, fmt.Sprintf(format, args...))
}

// Amend returns the policy with an amendment worked in, or p itself if there is nothing to change.
// An allow overrules a deny of the same or a wider target where the dialect lets it, and never a
// narrower deny. So some of the target may stay denied, which the caller should check and say.
func (p *Policy) Amend(a Amendment) (*Policy, error) {
	switch p.dialect {
	case OpenSandbox:
		return p.amendRules(a)
	case AllowOut:
		return p.amendLists(a)
	case Tenant:
		return p.amendTenant(a)
	default:
		return nil, inexact("it only names a config")
	}
}

// Covers reports whether t matches all that other matches. The zero Target is every address.
func (t Target) Covers(other Target) bool {
	switch {
	case t == Target{}:
		return !other.IsName()
	case other == Target{}, t.IsName() != other.IsName():
		return false
	case t.IsName():
		return t.Pattern.Covers(other.Pattern)
	}
	return t.Addrs.Contains(other.Addrs.From()) && t.Addrs.Contains(other.Addrs.To())
}
