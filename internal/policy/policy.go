package policy

import (
	"bytes"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
)

// MaxRules bounds the rules of one policy. Only the sidecar, which takes
// documents larger than 64 KiB, can reach it.
const MaxRules = 16384

// ErrTooManyRules is the cause when a policy is beyond MaxRules.
var ErrTooManyRules = fmt.Errorf("a policy has at most %d rules", MaxRules)

// Dialect is the way a policy is written.
type Dialect uint8

// The dialects, told apart by their fields.
const (
	OpenSandbox Dialect = iota // defaultAction, egress
	AllowOut                   // allow_out, deny_out, allow_internet_access
	Tenant                     // dns, egress_ip
	ConfigRef                  // sandbox_config_id
)

var dialects = [...]struct {
	name   string
	fields []string
	read   func(object, *Policy) error
}{
	OpenSandbox: {"egress", []string{"defaultAction", "egress"}, readOpenSandbox},
	AllowOut:    {"allow_out", []string{"allow_out", "deny_out", "allow_internet_access"}, readAllowOut},
	Tenant:      {"egress_ip", []string{"dns", "egress_ip"}, readTenant},
	ConfigRef:   {"sandbox_config_id", []string{"sandbox_config_id"}, readConfigRef},
}

// String names the dialect after its main field.
func (d Dialect) String() string { return dialects[d].name }

// Policy is a subject's own rules, compiled. It is immutable.
type Policy struct {
	dialect  Dialect
	document []byte // normalised JSON, as it is stored and as the API returns it
	size     int    // the number of rules

	defaultAllow bool
	nameRules    []nameRule
	names        nameIndex // a rank is an index into nameRules
	deniedNames  nameIndex // the same for the deny rules alone
	hasHTTP      bool      // one of nameRules is an HTTP rule
	addrRules    []addrRule
	plan         AddressPlan
	warnings     []string

	lenient bool // it may have inert rules
	inert   []inertRule

	offline    bool         // allow_internet_access is false
	dnsServers []netip.Addr // the "dns" field of the tenant dialect
	configID   string
}

// DenyAll is default deny with no rules.
var DenyAll = MustParse("{}")

// MustParse is Parse for a policy that is known to be valid.
func MustParse(text string) *Policy {
	p, err := Parse([]byte(text))
	if err != nil {
		panic(err)
	}
	return p
}

// Parse reads a policy in any dialect. Empty text, null and {} are default
// deny. An error names the field at fault.
func Parse(data []byte) (*Policy, error) { return parse(data, false) }

func parse(data []byte, lenient bool) (*Policy, error) {
	data = bytes.TrimSpace(bytes.TrimPrefix(data, []byte("\ufeff")))
	if len(data) == 0 || string(data) == "null" {
		data = []byte("{}")
	}
	if err := CheckJSON(data); err != nil {
		return nil, err
	}
	var known []string
	for _, d := range dialects {
		known = append(known, d.fields...)
	}
	fields, err := readObject(data, "", known...)
	if err != nil {
		return nil, err
	}
	p := &Policy{lenient: lenient}
	if p.dialect, err = dialectOf(fields); err != nil {
		return nil, err
	}
	if err := dialects[p.dialect].read(fields, p); err != nil {
		return nil, err
	}
	if p.plan, err = planAddresses(p.addrRules); err != nil {
		return nil, err
	}
	p.warnAboutDeadAddressRules()
	return p, nil
}

func dialectOf(fields object) (Dialect, error) {
	var dialect Dialect
	var found []string
	for d := range dialects {
		if at := slices.IndexFunc(dialects[d].fields, fields.has); at >= 0 {
			dialect, found = Dialect(d), append(found, dialects[d].fields[at])
		}
	}
	if len(found) > 1 {
		return 0, fmt.Errorf("%s: these fields belong to different dialects and cannot be mixed", strings.Join(found, " and "))
	}
	return dialect, nil
}

// countRule counts one more rule, valid or not, against MaxRules.
func (p *Policy) countRule(place Place) error {
	p.size++
	if p.size > MaxRules {
		return fmt.Errorf("%s: %w", place, ErrTooManyRules)
	}
	return nil
}

// parsePolicyTarget is ParseTarget without the ranges that only rule files may have.
func parsePolicyTarget(text string) (Target, error) {
	target, err := ParseTarget(text)
	if _, isPrefix := target.Addrs.Prefix(); err == nil && !target.IsName() && !isPrefix {
		return Target{}, errors.New("a policy takes addresses and CIDRs, not ranges")
	}
	return target, err
}

// addRule appends one rule. A zero target stands for every address.
func (p *Policy) addRule(place Place, allow bool, target Target, ports Ports) {
	switch {
	case target == Target{}:
		for _, everywhere := range prefixes("0.0.0.0/0", "::/0") {
			p.addrRules = append(p.addrRules, addrRule{everywhere, allow, ports, place})
		}
	case target.IsName():
		p.addNameRule(nameRule{pattern: target.Pattern, allow: allow, ports: ports, place: place})
	default:
		prefix, _ := target.Addrs.Prefix()
		p.addrRules = append(p.addrRules, addrRule{prefix, allow, ports, place})
	}
}

// MarshalJSON writes the policy back in its own dialect and order.
func (p *Policy) MarshalJSON() ([]byte, error) { return p.document, nil }

func (p *Policy) String() string { return string(p.document) }

// Dialect is the way the policy was written.
func (p *Policy) Dialect() Dialect { return p.dialect }

// Len is the number of rules.
func (p *Policy) Len() int { return p.size }

// DefaultAllow reports whether traffic that no rule matches passes.
func (p *Policy) DefaultAllow() bool { return p.defaultAllow }

// Addresses returns the address and port rules in the form the kernel takes.
func (p *Policy) Addresses() AddressPlan { return p.plan }
