package policy

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"regexp"
)

const maxTenantServers = 10

type tenantDocument struct {
	DNS      []string `json:"dns,omitzero"`
	EgressIP []string `json:"egress_ip,omitzero"`
}

func readTenant(fields object, p *Policy) error {
	var doc tenantDocument
	var err error
	if doc.DNS, err = stringList(fields, "dns"); err != nil {
		return err
	}
	if len(doc.DNS) > maxTenantServers {
		return fields.errorf("dns", "at most %d servers, got %d", maxTenantServers, len(doc.DNS))
	}
	for i, text := range doc.DNS {
		server, ok := parseAddr(text)
		if !ok {
			return fmt.Errorf("%s: %s: want a bare address, with no port", item("dns", i), Quote(text))
		}
		p.dnsServers = append(p.dnsServers, server)
	}

	if doc.EgressIP, err = stringList(fields, "egress_ip"); err != nil {
		return err
	}
	for i, text := range doc.EgressIP {
		place := item("egress_ip", i)
		if err := p.countRule(place); err != nil {
			return err
		}
		target, err := parsePolicyTarget(text)
		if err == nil && target.IsName() {
			err = fmt.Errorf("%s: want an address or a CIDR", Quote(text))
		}
		if err == nil {
			p.addRule(place, true, target, nil)
		} else if err := p.invalidTarget(true, text, fmt.Errorf("%s: %w", place, err)); err != nil {
			return err
		}
	}
	if doc.DNS == nil && doc.EgressIP == nil {
		doc.EgressIP = []string{} // "{}" would be parsed again as another dialect
	}
	p.document, err = json.Marshal(doc)
	return err
}

// CheckServers reports the first of a tenant's DNS servers that may not be
// queried. The daemon sends those queries from its own address, so each server must
// be an address that the operator would let a sandbox reach.
func (e Evaluator) CheckServers() error {
	for i, server := range e.Policy.dnsServers {
		if err := e.checkServer(server); err != nil {
			return fmt.Errorf("%s: %s %w", item("dns", i), server, err)
		}
	}
	return nil
}

func (e Evaluator) checkServer(server netip.Addr) error {
	if place, denied := e.Overlay.Deny.MatchAddr(EmbeddedIPv4(server)); denied {
		return fmt.Errorf("is denied by %s", place)
	}
	if place, denied := e.Overlay.Deny.MatchAddr(server); denied {
		return fmt.Errorf("is denied by %s", place)
	}
	if e.Pod.Local(server) {
		return errors.New("is the pod itself or one of its sandboxes")
	}
	if _, shared := e.Overlay.Allow.MatchAddr(server); !shared && !e.leasable(server) {
		return errors.New("is internal, and in neither allow.always nor leasable.cidrs")
	}
	return nil
}

// A config's id is also a file name and part of a ConfigMap key.
var configIDForm = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9._-]{0,127}$`)

// CheckConfigID reports whether id can name a tenant config.
func CheckConfigID(id string) error {
	if !configIDForm.MatchString(id) {
		return fmt.Errorf("%s: want 1 to 128 letters, digits, dots, dashes or underscores, starting with a letter or digit", Quote(id))
	}
	return nil
}

func readConfigRef(fields object, p *Policy) (err error) {
	const name = "sandbox_config_id"
	if p.configID, err = field[string](fields, name, "a string"); err != nil {
		return err
	}
	if err := CheckConfigID(p.configID); err != nil {
		return fields.errorf(name, "%w", err)
	}
	p.document, err = json.Marshal(map[string]string{name: p.configID})
	return err
}

// ConfigID is the tenant config that a ConfigRef policy stands for. A ConfigRef
// policy denies everything until the caller replaces it with the config's policy.
func (p *Policy) ConfigID() string { return p.configID }
