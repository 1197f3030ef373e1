package credentials

import (
	"cmp"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"unicode/utf8"

	"fastlet-egress/internal/policy"
)

const (
	// MaxBodyBytes is the largest body in which placeholders are replaced.
	MaxBodyBytes = 1 << 20

	// MaxBodyGrowth and maxHeadGrowth bound what substitutions may add to a request.
	MaxBodyGrowth = 1 << 20
	maxHeadGrowth = 64 << 10
)

// Refusal is why a request must not go to its origin. The sandbox gets its status and text.
type Refusal struct {
	Status int
	Text   string
}

func (r *Refusal) Error() string { return r.Text }

// The refusals. Every error of Match and of an Injection is or wraps one of them.
var (
	ErrAmbiguousBinding     = &Refusal{http.StatusForbidden, "credential binding ambiguous"}
	ErrAmbiguousPath        = &Refusal{http.StatusForbidden, policy.ErrAmbiguousPath.Error()}
	ErrAmbiguousSubstituted = &Refusal{http.StatusForbidden, policy.ErrAmbiguousSubstitutedPath.Error()}
	ErrTooManyPlaceholders  = &Refusal{http.StatusRequestEntityTooLarge, "the request would grow too much with its placeholders replaced"}
	ErrExchangeFailed       = &Refusal{http.StatusProxyAuthRequired, "credential resolution unavailable"}
)

// Request is the head of a request. The caller has made sure that it goes to Host, and
// over TLS that Host is the SNI.
type Request struct {
	TLS    bool
	Host   policy.Name
	Port   uint16 // one of the intercepted ports
	Method string
	Target string // the raw path and query, as the client sent them
	Header http.Header
}

// Injection is what a vault does to one request. Its steps are Resolve, RewriteHead,
// perhaps RewriteBody, and then Redactor for the reply. One goroutine uses it at a time.
type Injection struct {
	vault     *Vault
	bindings  []*binding
	bySurface map[Surface]*substituter
	headers   []injectedHeader
	resolved  []resolution
}

// Format keeps the secrets out of any message that the injection is printed into.
func (in *Injection) Format(out fmt.State, _ rune) { fmt.Fprint(out, in.Bindings()) }

// Match finds the bindings of a request and guards its path. If there are none it returns
// nil, and the request goes on untouched. The vault may be nil.
func (v *Vault) Match(r Request) (*Injection, error) {
	if v == nil || r.TLS && r.Port == policy.PortHTTP || !r.TLS && r.Port == policy.PortHTTPS {
		return nil, nil
	}
	path, _, _ := strings.Cut(r.Target, "?")
	in := &Injection{vault: v}
	var others []*binding
	for _, b := range v.bindings {
		switch {
		case !b.hasScheme(r.TLS) || b.matchHost(r.Host) == noHost:
		case b.requests.Matches(r.Method, path):
			in.bindings = append(in.bindings, b)
		default:
			others = append(others, b)
		}
	}
	if len(in.bindings) == 0 {
		return nil, nil
	}
	slices.SortStableFunc(in.bindings, func(a, b *binding) int { return cmp.Compare(b.matchHost(r.Host), a.matchHost(r.Host)) })
	if err := in.gather(); err != nil {
		return nil, err
	}
	sameBindings := func(decoded string) bool {
		matches := func(b *binding) bool { return b.requests.Matches(r.Method, decoded) }
		return !slices.ContainsFunc(others, matches) && !slices.ContainsFunc(in.bindings, func(b *binding) bool { return !matches(b) })
	}
	if policy.GuardPath(path, sameBindings) != nil {
		return nil, ErrAmbiguousPath
	}
	return in, nil
}

// gather refuses two bindings that set one header or substitute on one surface.
func (in *Injection) gather() error {
	for _, b := range in.bindings {
		if err := in.addHeaders(b.headers); err != nil {
			return err
		}
		if in.bySurface == nil && len(b.substitutions) > 0 {
			in.bySurface = map[Surface]*substituter{}
		}
		for surface, substituter := range b.substitutions {
			if in.bySurface[surface] != nil {
				return ErrAmbiguousBinding
			}
			in.bySurface[surface] = substituter
		}
	}
	return nil
}

func (in *Injection) addHeaders(headers []injectedHeader) error {
	for _, header := range headers {
		if slices.ContainsFunc(in.headers, func(other injectedHeader) bool { return other.name == header.name }) {
			return ErrAmbiguousBinding
		}
		in.headers = append(in.headers, header)
	}
	return nil
}

// Bindings returns the names of the bindings that matched: those with an exact host first, then by name.
func (in *Injection) Bindings() []string {
	names := make([]string, len(in.bindings))
	for i, b := range in.bindings {
		names[i] = b.Name
	}
	return names
}

// RewriteHead replaces the placeholders in r.Target and r.Header, and then sets the credential
// headers. From then on the request holds secrets, even after an error.
func (in *Injection) RewriteHead(r *Request) error {
	if len(in.bySurface) > 0 {
		if err := in.substituteHead(r); err != nil {
			return err
		}
	}
	for _, header := range in.headers {
		r.Header[header.name] = []string{header.prefix + header.value.Reveal()}
	}
	return nil
}

func (in *Injection) substituteHead(r *Request) error {
	room, fits := maxHeadGrowth, true
	replace := func(surface Surface, text string, encode func(string) string) string {
		replaced, ok := in.bySurface[surface].replace(text, encode, room)
		room -= len(replaced) - len(text)
		fits = fits && ok
		return replaced
	}
	path, query, hasQuery := strings.Cut(r.Target, "?")
	newPath := replace(InPath, path, encodeURL)
	r.Target = newPath
	if hasQuery {
		r.Target += "?" + replace(InQuery, query, encodeURL)
	}
	for name, values := range r.Header {
		if name != "Content-Type" && slices.Contains(reservedHeaders, name) {
			continue
		}
		for i := 0; i < len(values) && fits; i++ {
			values[i] = replace(InHeader, values[i], encodeRaw)
		}
	}
	if !fits {
		return ErrTooManyPlaceholders
	}
	if newPath != path && (!strings.HasPrefix(newPath, "/") || policy.GuardSubstitutedPath(newPath) != nil) {
		return ErrAmbiguousSubstituted
	}
	return nil
}

// WantsBody reports whether the body should be read for RewriteBody. length is negative if
// it is unknown. If the body then has more than MaxBodyBytes, it goes on unchanged.
func (in *Injection) WantsBody(header http.Header, length int64) bool {
	encoded := slices.ContainsFunc(header["Content-Encoding"], func(coding string) bool {
		return !strings.EqualFold(strings.TrimSpace(coding), "identity")
	})
	return in.bySurface[InBody] != nil && length != 0 && length <= MaxBodyBytes && !encoded && !strings.HasPrefix(mediaType(header), "multipart/")
}

// RewriteBody replaces the placeholders in a whole body that WantsBody asked for. The caller sets the new length.
func (in *Injection) RewriteBody(header http.Header, body string) (string, error) {
	if len(body) > MaxBodyBytes || !utf8.ValidString(body) {
		return body, nil
	}
	encode := encodeRaw
	switch media := mediaType(header); {
	case media == "application/json" || strings.HasSuffix(media, "+json"):
		encode = encodeJSON
	case media == "application/x-www-form-urlencoded":
		encode = encodeForm
	}
	replaced, fits := in.bySurface[InBody].replace(body, encode, MaxBodyGrowth)
	if !fits {
		return "", ErrTooManyPlaceholders
	}
	return replaced, nil
}

func mediaType(header http.Header) string {
	media, _, _ := strings.Cut(header.Get("Content-Type"), ";")
	return strings.ToLower(strings.TrimSpace(media))
}

// Redactor hides the vault's values, and what resolvers gave for this request.
func (in *Injection) Redactor() Redactor {
	redactor := in.vault.Redactor()
	for _, resolved := range in.resolved {
		redactor.secrets = append(redactor.secrets, resolved.secrets)
		for _, header := range resolved.headers {
			redactor.removed = append(redactor.removed, header.name)
		}
	}
	return redactor
}
