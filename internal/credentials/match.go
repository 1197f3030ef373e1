package credentials

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"fastlet-egress/internal/policy"
)

// binding is a normalised Binding, with what it takes to apply it.
type binding struct {
	Binding
	hosts    []policy.Pattern
	requests policy.RequestPattern

	headers       []injectedHeader
	exchange      *credential // nil unless a resolver gives the headers
	substitutions map[Surface]*substituter
}

var defaultMethods = []string{"GET", "POST", "PUT", "PATCH", "DELETE"}

const everyPath = "/*"

func orDefault(given []string, defaults ...string) []string {
	if len(given) == 0 {
		return defaults
	}
	return given
}

func (b *binding) setMatch(given Match, scoped bool) (err error) {
	switch {
	case len(given.Hosts) == 0:
		return errors.New("hosts: cannot be empty")
	case scoped && len(given.Methods) == 0:
		return errors.New("methods: required under CREDENTIAL_VAULT_REQUIRE_SCOPED_MATCH")
	case slices.ContainsFunc(given.Ports, func(port int) bool { return port != policy.PortHTTP && port != policy.PortHTTPS }):
		return errors.New("ports: only 80 and 443 are accepted; the scheme gives the port")
	}
	match := &b.Match
	if match.Schemes, err = normalise("schemes", orDefault(given.Schemes, "https"), normaliseScheme); err != nil {
		return err
	}
	if match.Hosts, err = normalise("hosts", given.Hosts, normaliseHost); err != nil {
		return err
	}
	b.requests, err = policy.ParseRequestPattern(orDefault(given.Methods, defaultMethods...), orDefault(given.Paths, everyPath))
	if err != nil {
		return err
	}
	match.Methods, match.Paths = b.requests.Methods, b.requests.Paths
	if scoped && slices.Contains(match.Paths, everyPath) {
		return errors.New(`paths: required, and none may be "/*", under CREDENTIAL_VAULT_REQUIRE_SCOPED_MATCH`)
	}
	for _, host := range match.Hosts {
		name, wildcard := strings.CutPrefix(host, "*.")
		b.hosts = append(b.hosts, policy.Pattern{Name: policy.Name(name), Wildcard: wildcard})
	}
	return nil
}

// normalise trims and converts each item of a list, and drops repeats.
func normalise[T ~string](field string, given []T, convert func(string) (T, error)) ([]T, error) {
	var list []T
	seen := map[T]bool{}
	for i, text := range given {
		converted, err := convert(strings.TrimSpace(string(text)))
		if err != nil {
			return nil, fmt.Errorf("%s: %w", item(field, i), err)
		}
		if !seen[converted] {
			seen[converted] = true
			list = append(list, converted)
		}
	}
	return list, nil
}

func normaliseScheme(text string) (string, error) {
	scheme := strings.ToLower(text)
	if scheme != "https" && scheme != "http" {
		return "", errors.New(`want "https" or "http"`)
	}
	return scheme, nil
}

const hostLabel = `[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?`

var hostName = regexp.MustCompile(`^(` + hostLabel + `\.)+` + hostLabel + `$`)

func normaliseHost(text string) (string, error) {
	host := strings.TrimSuffix(strings.ToLower(text), ".")
	name := strings.TrimPrefix(host, "*.")
	if _, err := policy.ParseName(name); err != nil || !hostName.MatchString(name) {
		return "", errors.New(`want a name such as "api.example.org" or "*.example.org", with no address, port or underscore`)
	}
	return host, nil
}

func (b *binding) hasScheme(tls bool) bool {
	if tls {
		return slices.Contains(b.Match.Schemes, "https")
	}
	return slices.Contains(b.Match.Schemes, "http")
}

// hostMatch is how a binding covers a host. A greater one goes first.
type hostMatch int

const (
	noHost hostMatch = iota
	byWildcard
	exactly
)

func (b *binding) matchHost(host policy.Name) hostMatch {
	best := noHost
	for _, pattern := range b.hosts {
		if !pattern.Wildcard && pattern.Name == host {
			return exactly
		}
		if pattern.Wildcard && host.Below(pattern.Name) {
			best = byWildcard
		}
	}
	return best
}

// checkAmbiguity refuses two bindings that one request could match with equal right.
func checkAmbiguity(bindings []*binding) error {
	var hosts, methods, paths int
	for i, b := range bindings {
		hosts, methods, paths = hosts+len(b.hosts), methods+len(b.Match.Methods), paths+len(b.Match.Paths)
		if max(hosts, methods, paths) > maxPatterns {
			return fmt.Errorf("%s.match: all bindings together have at most %d hosts, and as many methods and paths", item("bindings", i), maxPatterns)
		}
		for j, earlier := range bindings[:i] {
			if b.competesWith(earlier) {
				return fmt.Errorf("%s.match: ambiguous, as a request can match %s as well", item("bindings", i), item("bindings", j))
			}
		}
	}
	return nil
}

func (b *binding) competesWith(other *binding) bool {
	equal := func(a, b string) bool { return a == b }
	return anyPair(b.hosts, other.hosts, hostsCompete) && anyPair(b.Match.Schemes, other.Match.Schemes, equal) && b.requests.Overlaps(other.requests)
}

// hostsCompete is false for an exact host beside a wildcard that covers it.
func hostsCompete(a, b policy.Pattern) bool {
	nested := a.Wildcard && (a.Name.Below(b.Name) || b.Name.Below(a.Name))
	return a.Wildcard == b.Wildcard && (a.Name == b.Name || nested)
}

func anyPair[T any](first, second []T, holds func(a, b T) bool) bool {
	for _, a := range first {
		for _, b := range second {
			if holds(a, b) {
				return true
			}
		}
	}
	return false
}
