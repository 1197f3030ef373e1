package policy

import (
	"cmp"
	"fmt"
)

// Verdict is a decision and the rule behind it. The zero value denies.
type Verdict struct {
	Allowed bool
	Reason  Reason
	Place   Place // set where a written rule decided

	// Ports narrows an allowed name to these TCP ports. Empty means all traffic.
	Ports Ports

	// HTTPOnly narrows an allowed name further, to the requests that Evaluator.Request allows.
	HTTPOnly bool
}

// Rule names what decided: a place such as "deny.always:12", or else the reason.
func (v Verdict) Rule() string {
	if v.Place.File != "" {
		return v.Place.String()
	}
	return v.Reason.String()
}

func (v Verdict) String() string {
	if v.Allowed {
		return "allowed by " + v.Rule()
	}
	return "denied by " + v.Rule()
}

// Reason is the kind of rule that decided.
type Reason uint8

// The reasons. Their text is used in logs and as metric labels.
const (
	ReasonInactive     Reason = iota // unknown source, or a subject that is not active
	ReasonLocal                      // a sibling or the pod itself
	ReasonDNSPort                    // port 53 belongs to the DNS server
	ReasonDoT                        // port 853
	ReasonDoH                        // DoH blocking
	ReasonPortCap                    // outside reachable.ports.cap
	ReasonDenyAlways                 // deny.always
	ReasonAllowAlways                // allow.always
	ReasonRule                       // one of the subject's rules
	ReasonLease                      // a lease from a name that the subject's policy allows
	ReasonAlias                      // the target of an allowed name's CNAME
	ReasonDefault                    // the subject's default
	ReasonNoDNS                      // the policy turns DNS off
	ReasonInternal                   // a name cannot open an internal address
	ReasonChainedProxy               // the chained proxy's own address
)

var reasonTexts = [...]string{
	"inactive", "local", "dns_port", "dot", "doh", "port_cap", "deny_always", "allow_always",
	"rule", "lease", "alias", "default", "no_dns", "internal", "chained_proxy",
}

func (r Reason) String() string { return reasonTexts[r] }

// Place is where a rule is written: a line of an operator's file, or an item of
// a policy's list.
type Place struct {
	File   string // the file, or the policy's field
	Number int    // the line, from 1; or the item, from 0
	InList bool
}

func (p Place) String() string {
	if p.InList {
		return fmt.Sprintf("%s[%d]", p.File, p.Number)
	}
	return fmt.Sprintf("%s:%d", p.File, p.Number)
}

func item(field string, index int) Place { return Place{File: field, Number: index, InList: true} }

// Compare orders places by file, then by number.
func (p Place) Compare(other Place) int {
	return cmp.Or(cmp.Compare(p.File, other.File), cmp.Compare(p.Number, other.Number))
}
