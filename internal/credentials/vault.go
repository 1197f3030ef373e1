package credentials

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"unicode"

	"fastlet-egress/internal/policy"
)

// The limits of a vault.
const (
	maxCredentials = 1024
	maxBindings    = 1024
	maxNameBytes   = 256 // of a credential, a binding, a header or a placeholder
	maxValueBytes  = 32 << 10

	// maxPatterns bounds the hosts of all bindings together, and likewise their
	// paths and their methods. The check for ambiguity compares every pair.
	maxPatterns = 8192
)

// Options are the settings that a vault is compiled under.
type Options struct {
	// RequireScopedMatch makes each binding list its methods and paths, and refuses the path "/*".
	RequireScopedMatch bool

	// SubjectName is what resolvers call the subject: SANDBOX_ID, or the Sandbox's name.
	SubjectName string

	// Exchanger serves exchange credentials. If it is nil, they are refused.
	Exchanger *Exchanger
}

// Vault is a checked document at one revision. It never changes, and is safe for concurrent use.
type Vault struct {
	revision    int64
	options     Options
	document    Document // normalised, and sorted by name
	credentials map[string]*credential
	bindings    []*binding // sorted by name
	secrets     *matcher   // every form of every bound value
	heapBytes   int
}

type credential struct {
	Credential
	revision int64     // the one that added or last replaced it
	endpoint *endpoint // nil for an inline credential
}

// Format keeps the vault's secrets out of any message that it is printed into.
func (v *Vault) Format(out fmt.State, _ rune) { fmt.Fprintf(out, "vault at revision %d", v.revision) }

// Compile checks a document, apart from what CheckPolicy checks. An error names the field at fault.
func Compile(doc Document, revision int64, options Options) (*Vault, error) {
	v := &Vault{revision: revision, options: options, credentials: map[string]*credential{}}
	switch {
	case len(doc.Credentials) > maxCredentials:
		return nil, fmt.Errorf("credentials: a vault has at most %d", maxCredentials)
	case len(doc.Bindings) > maxBindings:
		return nil, fmt.Errorf("bindings: a vault has at most %d", maxBindings)
	}
	for i, each := range doc.Credentials {
		if err := v.addCredential(each); err != nil {
			return nil, fmt.Errorf("%s.%w", item("credentials", i), err)
		}
	}
	for i, each := range doc.Bindings {
		if err := v.addBinding(each); err != nil {
			return nil, fmt.Errorf("%s.%w", item("bindings", i), err)
		}
	}
	if err := checkAmbiguity(v.bindings); err != nil {
		return nil, err
	}
	slices.SortFunc(v.bindings, func(a, b *binding) int { return cmp.Compare(a.Name, b.Name) })
	slices.SortFunc(v.document.Bindings, func(a, b Binding) int { return cmp.Compare(a.Name, b.Name) })
	slices.SortFunc(v.document.Credentials, func(a, b Credential) int { return cmp.Compare(a.Name, b.Name) })

	stored, err := json.Marshal(v.document.Reveal())
	if err != nil || len(stored) > MaxDocumentBytes {
		return nil, fmt.Errorf("document: with its defaults filled in, it has more than %d bytes", MaxDocumentBytes)
	}
	if v.secrets, err = boundSecrets(v.bindings); err != nil {
		return nil, err
	}
	v.heapBytes = v.estimateHeap(len(stored))
	return v, nil
}

// estimateHeap is given the length of the document's JSON.
func (v *Vault) estimateHeap(textBytes int) int {
	const (
		textFactor    = 2 // the document, and the room that allocations are rounded up to
		perCredential = 256
		perBinding    = 768
		perItem       = 96 // of a binding's lists
		perSurface    = 768
	)
	size := textFactor*textBytes + perCredential*len(v.credentials) + v.secrets.heapBytes()
	for _, b := range v.bindings {
		items := len(b.hosts) + len(b.Match.Methods) + len(b.Match.Paths) + 2*len(b.headers) + len(b.Auth.Substitutions)*(1+len(b.substitutions))
		size += perBinding + perItem*items + perSurface*len(b.substitutions)
	}
	return size
}

func checkName(text string) (string, error) {
	name := strings.TrimSpace(text)
	switch {
	case name == "":
		return "", errors.New("cannot be blank")
	case len(name) > maxNameBytes:
		return "", fmt.Errorf("has more than %d bytes", maxNameBytes)
	case hasControl(name):
		return "", errors.New("cannot hold a control character")
	}
	return name, nil
}

func hasControl(text string) bool { return strings.ContainsFunc(text, unicode.IsControl) }

func (v *Vault) addCredential(given Credential) (err error) {
	c := &credential{Credential: given, revision: v.revision}
	if c.Name, err = checkName(c.Name); err != nil {
		return fmt.Errorf("name: %w", err)
	}
	if v.credentials[c.Name] != nil {
		return errors.New("name: another credential has it too")
	}
	value := c.Source.Value.Reveal()
	switch SourceType(strings.TrimSpace(string(c.Source.Type))) {
	case "", Inline:
		switch {
		case value == "":
			return errors.New("source.value: cannot be empty")
		case len(value) > maxValueBytes:
			return fmt.Errorf("source.value: has more than %d bytes", maxValueBytes)
		case c.Source.Endpoint != "":
			return errors.New("source.endpoint: an inline source has none")
		}
	case Exchange:
		if value != "" {
			return errors.New("source.value: an exchange source has none")
		}
		if c.endpoint, err = v.options.Exchanger.checkEndpoint(c.Source.Endpoint); err != nil {
			return fmt.Errorf("source.endpoint: %w", err)
		}
	default:
		return errors.New(`source.type: want "inline" or "exchange"`)
	}
	v.credentials[c.Name] = c
	v.document.Credentials = append(v.document.Credentials, c.Credential)
	return nil
}

func (v *Vault) addBinding(given Binding) (err error) {
	b := &binding{}
	if b.Name, err = checkName(given.Name); err != nil {
		return fmt.Errorf("name: %w", err)
	}
	if slices.ContainsFunc(v.bindings, func(other *binding) bool { return other.Name == b.Name }) {
		return errors.New("name: another binding has it too")
	}
	if err := b.setMatch(given.Match, v.options.RequireScopedMatch); err != nil {
		return fmt.Errorf("match.%w", err)
	}
	if err := b.setAuth(given.Auth, v.credentials); err != nil {
		return fmt.Errorf("auth.%w", err)
	}
	v.bindings = append(v.bindings, b)
	v.document.Bindings = append(v.document.Bindings, b.Binding)
	return nil
}

// Revision counts the writes that led to this vault.
func (v *Vault) Revision() int64 { return v.revision }

// Document returns the normalised document. The lists inside its bindings are shared, so read-only.
func (v *Vault) Document() Document { return v.document.clone() }

// HeapBytes estimates the memory that the vault holds.
func (v *Vault) HeapBytes() int { return v.heapBytes }

// HasBindings is false for a vault that changes no request, and for nil.
func (v *Vault) HasBindings() bool { return v != nil && len(v.bindings) > 0 }

// HasHTTPS reports whether a binding needs connections to be decrypted.
func (v *Vault) HasHTTPS() bool {
	return slices.ContainsFunc(v.bindings, func(b *binding) bool { return b.hasScheme(true) })
}

// Binds reports whether a binding covers a host, over TLS or in plain text. A nil vault binds nothing.
func (v *Vault) Binds(tls bool, host policy.Name) bool {
	return v != nil && slices.ContainsFunc(v.bindings, func(b *binding) bool { return b.hasScheme(tls) && b.matchHost(host) != noHost })
}

// NamesHost reports whether a binding lists a host itself, and not only a wildcard that covers it.
func (v *Vault) NamesHost(host policy.Name) bool {
	return v != nil && slices.ContainsFunc(v.bindings, func(b *binding) bool { return b.matchHost(host) == exactly })
}

// CheckPolicy returns an error unless the rules allow every bound host and none is
// on the pass-through list. A host that only the default allows gets a warning.
func (v *Vault) CheckPolicy(rules policy.Evaluator) (warnings []string, err error) {
	for _, b := range v.bindings {
		for _, host := range b.hosts {
			place := fmt.Sprintf("binding %s: match.hosts: %s", policy.Quote(b.Name), host)
			name := host.Name
			if host.Wildcard {
				name = "probe." + name
			}
			if _, listed := rules.Pod.Interception.PassThrough.MatchName(name); listed {
				return nil, fmt.Errorf("%s is on the pass-through list, so it is never decrypted", place)
			}
			verdict := rules.Name(name)
			if !verdict.Allowed {
				return nil, fmt.Errorf("%s is not allowed by the egress policy (denied by %s)", place, verdict.PublicRule())
			}
			if verdict.Reason == policy.ReasonDefault && warnings == nil {
				warnings = []string{place + " is allowed only by the policy's default; a vault is safer under default deny"}
			}
		}
	}
	return warnings, nil
}
