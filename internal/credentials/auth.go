package credentials

import (
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"

	"golang.org/x/net/http/httpguts"
)

// The limits of one binding.
const (
	maxCustomHeaders = 32
	maxSubstitutions = 64
)

// reservedHeaders frame or route a request, so no credential may go into one.
var reservedHeaders = []string{
	"Host", "Content-Length", "Content-Type", "Transfer-Encoding", "Connection", "Upgrade", "Te", "Trailer",
	"Proxy-Authorization", "Proxy-Authenticate", "Forwarded", "X-Forwarded-For", "X-Forwarded-Host", "X-Forwarded-Proto",
}

// injectedHeader is sent as prefix and value together.
type injectedHeader struct {
	name, prefix string
	value        Secret
}

func checkHeaderName(text string) (string, error) {
	name := http.CanonicalHeaderKey(strings.TrimSpace(text))
	switch {
	case !httpguts.ValidHeaderFieldName(name) || len(name) > maxNameBytes:
		return "", errors.New("want the name of an HTTP header")
	case slices.Contains(reservedHeaders, name):
		return "", fmt.Errorf("%s cannot carry a credential", name)
	}
	return name, nil
}

func (b *binding) setAuth(given Auth, known map[string]*credential) error {
	b.Auth = Auth{Type: AuthType(strings.TrimSpace(string(given.Type))), Credential: strings.TrimSpace(given.Credential)}
	err := b.setHeaders(given, known)
	if err != nil {
		return err
	}
	if len(given.Substitutions) > maxSubstitutions {
		return fmt.Errorf("substitutions: a binding has at most %d", maxSubstitutions)
	}
	values := map[Surface]map[string]Secret{}
	for i, each := range given.Substitutions {
		if err := b.addSubstitution(each, known, values); err != nil {
			return fmt.Errorf("%s.%w", item("substitutions", i), err)
		}
	}
	b.substitutions = map[Surface]*substituter{}
	for surface, byPlaceholder := range values {
		b.substitutions[surface] = newSubstituter(byPlaceholder)
	}
	return nil
}

// setHeaders drops the fields that a type with headers does not use, as OpenSandbox does.
func (b *binding) setHeaders(given Auth, known map[string]*credential) (err error) {
	switch b.Auth.Type {
	case Bearer:
		return b.addHeader("Authorization", "Bearer ", known[b.Auth.Credential])
	case Basic:
		return b.addHeader("Authorization", "Basic ", known[b.Auth.Credential])
	case APIKey:
		if b.Auth.Name, err = checkHeaderName(given.Name); err != nil {
			return fmt.Errorf("name: %w", err)
		}
		return b.addHeader(b.Auth.Name, "", known[b.Auth.Credential])
	case CustomHeaders:
		b.Auth.Credential = ""
		return b.addCustomHeaders(given.Headers, known)
	case Passthrough:
		if b.Auth.Credential != "" || given.Name != "" || len(given.Headers) > 0 {
			return errors.New("type: passthrough takes no credential, name or headers")
		}
	case "":
		b.exchange = known[b.Auth.Credential]
		if b.exchange == nil || b.exchange.endpoint == nil {
			return errors.New("credential: without a type, it must name an exchange credential")
		}
		if given.Name != "" || len(given.Headers)+len(given.Substitutions) > 0 {
			return errors.New("type: required with name, headers or substitutions")
		}
	default:
		return errors.New(`type: want "bearer", "basic", "apiKey", "customHeaders" or "passthrough"`)
	}
	return nil
}

func (b *binding) addCustomHeaders(headers []CustomHeader, known map[string]*credential) error {
	if len(headers) == 0 || len(headers) > maxCustomHeaders {
		return fmt.Errorf("headers: want 1 to %d", maxCustomHeaders)
	}
	for i, given := range headers {
		name, err := checkHeaderName(given.Name)
		if err != nil {
			return fmt.Errorf("%s.name: %w", item("headers", i), err)
		}
		if slices.ContainsFunc(b.headers, func(other injectedHeader) bool { return other.name == name }) {
			return fmt.Errorf("%s.name: given twice", item("headers", i))
		}
		header := CustomHeader{Name: name, Credential: strings.TrimSpace(given.Credential)}
		if err := b.addHeader(name, "", known[header.Credential]); err != nil {
			return fmt.Errorf("%s.%w", item("headers", i), err)
		}
		b.Auth.Headers = append(b.Auth.Headers, header)
	}
	return nil
}

func (b *binding) addHeader(name, prefix string, c *credential) error {
	value, err := inlineValue(c, true)
	b.headers = append(b.headers, injectedHeader{name, prefix, value})
	return err
}

// inlineValue does not quote the reference, as a secret is easily pasted there by mistake.
func inlineValue(c *credential, forHeader bool) (Secret, error) {
	switch {
	case c == nil:
		return Secret{}, errors.New("credential: names no credential of this vault")
	case c.endpoint != nil:
		return Secret{}, errors.New("credential: an exchange credential goes only with an auth that has no type")
	case forHeader && hasControl(c.Source.Value.Reveal()):
		return Secret{}, errors.New("credential: its value has a control character, such as a line break, so it cannot go into a header")
	}
	return c.Source.Value, nil
}

func normaliseSurface(text string) (Surface, error) {
	surface := Surface(strings.ToLower(text))
	if !slices.Contains([]Surface{InPath, InQuery, InHeader, InBody}, surface) {
		return "", errors.New(`want "path", "query", "header" or "body"`)
	}
	return surface, nil
}

// addSubstitution notes the placeholder's value in values, for each of its surfaces.
func (b *binding) addSubstitution(given Substitution, known map[string]*credential, values map[Surface]map[string]Secret) error {
	if strings.TrimSpace(given.Placeholder) == "" || len(given.Placeholder) > maxNameBytes {
		return fmt.Errorf("placeholder: cannot be blank, and has at most %d bytes", maxNameBytes)
	}
	if len(given.In) == 0 {
		return errors.New("in: cannot be empty")
	}
	surfaces, err := normalise("in", given.In, normaliseSurface)
	if err != nil {
		return err
	}
	substitution := Substitution{Credential: strings.TrimSpace(given.Credential), Placeholder: given.Placeholder, In: surfaces}
	value, err := inlineValue(known[substitution.Credential], slices.Contains(surfaces, InHeader))
	if err != nil {
		return err
	}
	for _, surface := range surfaces {
		if _, taken := values[surface][given.Placeholder]; taken {
			return fmt.Errorf("placeholder: an earlier substitution has it for the %s too", surface)
		}
		if values[surface] == nil {
			values[surface] = map[string]Secret{}
		}
		values[surface][given.Placeholder] = value
	}
	b.Auth.Substitutions = append(b.Auth.Substitutions, substitution)
	return nil
}
