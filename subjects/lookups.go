package subjects

import (
	"context"
	"net/netip"
	"time"

	"fastlet-egress/internal/policy"
	"fastlet-egress/subjects/enforce"
	"fastlet-egress/subjects/leases"
)

// Lookups is what the DNS server needs of the subjects. It takes no key lock.
type Lookups struct {
	Enforcer *enforce.Enforcer

	// OnDeniedName hears that a sandbox has asked for a name whose addresses its policy denies. It must not wait.
	OnDeniedName func(uid string, name policy.Name)
}

// Ask judges a DNS question from source. Aliases count only for questions about addresses.
func (l Lookups) Ask(source netip.Addr, name policy.Name, wantsAddress bool) (policy.Subject, policy.Lookup) {
	v := l.Enforcer.View()
	s := v.At(source)
	if !s.Active() {
		return policy.Subject{}, policy.Lookup{}
	}
	asker := v.Public(s)
	if !wantsAddress {
		return asker, asker.Rules.Lookup(name)
	}
	lookup := s.Book.Lookup(asker.Rules, name, time.Now())
	if lookup.Reason == policy.ReasonRule && !lookup.Allowed && asker.Rules.DeniesAddressesOf(name) {
		l.OnDeniedName(s.UID, name)
	}
	return asker, lookup
}

// Leased reports whether an answer is allowed and the kernel already holds all that it earns.
func (l Lookups) Leased(asker policy.Subject, answer policy.Resolution) bool {
	return l.Enforcer.Leased(asker, leases.Answer{Resolution: answer})
}

// Admit judges an answer under the rules that are in force by now, and returns
// once the kernel holds its leases.
func (l Lookups) Admit(ctx context.Context, asker policy.Subject, answer policy.Resolution) (policy.Lookup, error) {
	if l.Leased(asker, answer) {
		if lookup := asker.Rules.Lookup(answer.Name); lookup.Allowed {
			return lookup, nil
		}
	}
	return l.Enforcer.Admit(ctx, asker, leases.Answer{Resolution: answer})
}
