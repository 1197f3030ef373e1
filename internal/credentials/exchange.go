package credentials

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/http"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"time"

	"go.uber.org/zap"
	"golang.org/x/net/http/httpguts"

	"fastlet-egress/internal/policy"
)

// The limits of what a resolver is asked and may reply.
const (
	maxExchangeBytes      = 64 << 10
	maxExchangeValueBytes = 8 << 10
	maxQuestionHeaders    = 64
	maxReplyHeaders       = 16
	maxRedactions         = 64
	maxResolvedFormsBytes = 256 << 10
)

// resolution is what a resolver gave for one request.
type resolution struct {
	headers []injectedHeader
	secrets *matcher
}

// Resolve asks the resolvers of the request's exchange bindings, if it has any. Call it before
// RewriteHead, so that they see the client's own request. current returns the subject's vault as
// it is by then, or nil. An error's text may go into an event; the sandbox gets only its Refusal.
func (in *Injection) Resolve(ctx context.Context, uid string, r Request, current func() *Vault) error {
	from := caller{uid, in.vault.options.SubjectName}
	for _, b := range in.bindings {
		if b.exchange == nil {
			continue
		}
		x, start := in.vault.options.Exchanger, time.Now()
		resolved, err := x.resolve(ctx, from, b, r)
		if err == nil && !current().stillHas(in) {
			err = errors.New("the binding or its credential changed meanwhile")
		}
		x.audit(from, b, r.Host, time.Since(start), err)
		if err != nil {
			return fmt.Errorf("%w: credential %s: %w", ErrExchangeFailed, policy.Quote(b.exchange.Name), err)
		}
		if err := in.addHeaders(resolved.headers); err != nil {
			return err
		}
		in.resolved = append(in.resolved, resolved)
	}
	return nil
}

// HeapBytes is the memory that Resolve has added, which lasts until the reply has ended.
func (in *Injection) HeapBytes() (size int) {
	for _, resolved := range in.resolved {
		size += resolved.secrets.heapBytes()
	}
	return size
}

// stillHas reports whether the bindings of an injection, and their credentials, are in this vault unchanged.
func (v *Vault) stillHas(in *Injection) bool {
	if v == nil || v == in.vault {
		return v != nil
	}
	for _, b := range in.bindings {
		at := indexOf(v.document.Bindings, b.Name)
		if at < 0 || !reflect.DeepEqual(v.document.Bindings[at], b.Binding) {
			return false
		}
		for _, name := range b.credentialNames() {
			if !reflect.DeepEqual(v.credentials[name].Source, in.vault.credentials[name].Source) {
				return false
			}
		}
	}
	return true
}

func (b *binding) credentialNames() (names []string) {
	if b.Auth.Credential != "" {
		names = append(names, b.Auth.Credential)
	}
	for _, header := range b.Auth.Headers {
		names = append(names, header.Credential)
	}
	for _, substitution := range b.Auth.Substitutions {
		names = append(names, substitution.Credential)
	}
	return names
}

func (x *Exchanger) resolve(ctx context.Context, from caller, b *binding, r Request) (resolution, error) {
	question, err := newQuestion(from, b, r)
	if err != nil {
		return resolution{}, err
	}
	reply, err := x.call(ctx, from, b.exchange.endpoint, question)
	if err != nil {
		return resolution{}, err
	}
	return parseResolution(reply)
}

// audit counts every call. Its log line is OpenSandbox's, at debug level because the request's event says as much.
func (x *Exchanger) audit(from caller, b *binding, host policy.Name, took time.Duration, err error) {
	outcome := outcomeResolved
	if errors.Is(err, errCallTimeout) {
		outcome = outcomeTimeout
	} else if err != nil {
		outcome = outcomeDenied
	}
	x.outcomes.WithLabelValues(outcome).Inc()
	x.log.Debug("credential_resolve_audit", zap.String("resolution", outcome), zap.String("credential", b.exchange.Name), zap.String("binding", b.Name),
		zap.String("target_host", string(host)), zap.String("subject", from.name), zap.Int64("duration_ms", took.Milliseconds()), zap.Error(err))
}

type question struct {
	Subject     string `json:"subject"`
	Credential  string `json:"credential"`
	Binding     string `json:"binding"`
	Destination struct {
		Scheme    string      `json:"scheme"`
		Authority string      `json:"authority"`
		SNI       policy.Name `json:"sni"`
	} `json:"destination"`
	Request struct {
		Method  string            `json:"method"`
		Host    policy.Name       `json:"host"`
		Path    string            `json:"path"`
		Headers map[string]string `json:"headers"`
	} `json:"request"`
}

func newQuestion(from caller, b *binding, r Request) ([]byte, error) {
	if !r.TLS {
		return nil, errors.New("an exchange credential needs TLS")
	}
	headers, err := questionHeaders(r.Header)
	if err != nil {
		return nil, err
	}
	q := question{Subject: from.name, Credential: b.exchange.Name, Binding: b.Name}
	q.Destination.Scheme, q.Destination.SNI = "https", r.Host
	q.Destination.Authority = net.JoinHostPort(string(r.Host), strconv.Itoa(int(r.Port)))
	q.Request.Method, q.Request.Host, q.Request.Path, q.Request.Headers = r.Method, r.Host, r.Target, headers
	encoded, err := json.Marshal(q)
	if err != nil || len(encoded) > maxExchangeBytes {
		return nil, fmt.Errorf("the request's head has more than %d bytes", maxExchangeBytes)
	}
	return encoded, nil
}

// withheldHeaders describe one hop, so a resolver is not told of them.
var withheldHeaders = []string{"host", "content-length", "expect", "connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade"}

// questionHeaders refuses a repeated header, as the resolver and the origin might each take another value.
// net/http has joined the cookies of HTTP/2 already.
func questionHeaders(header http.Header) (map[string]string, error) {
	headers := map[string]string{}
	for name, values := range header {
		name = strings.ToLower(name)
		switch {
		case len(values) == 0, slices.Contains(withheldHeaders, name), strings.HasPrefix(name, "proxy-"),
			httpguts.HeaderValuesContainsToken(header["Connection"], name):
		case len(values) > 1:
			return nil, errors.New("the request repeats a header")
		case len(values[0]) > maxExchangeValueBytes || len(headers) == maxQuestionHeaders:
			return nil, fmt.Errorf("the request has more than %d headers, or one of more than %d bytes", maxQuestionHeaders, maxExchangeValueBytes)
		default:
			headers[name] = values[0]
		}
	}
	return headers, nil
}

func parseResolution(body []byte) (resolution, error) {
	var reply struct {
		Headers    map[string]string   `json:"headers"`
		Redactions map[string][]string `json:"redactions"`
	}
	// The decoder's error names fields, which here are the resolver's own text.
	if len(body) > maxExchangeBytes || decodeStrictly(body, &reply) != nil {
		return resolution{}, fmt.Errorf("the reply is not an object of headers and redactions within %d bytes", maxExchangeBytes)
	}
	if len(reply.Headers) == 0 || len(reply.Headers) > maxReplyHeaders {
		return resolution{}, fmt.Errorf("the reply must have 1 to %d headers", maxReplyHeaders)
	}
	var resolved resolution
	var values, forms []string
	for _, redactions := range reply.Redactions {
		values = append(values, redactions...)
	}
	if len(values) > maxRedactions {
		return resolution{}, fmt.Errorf("the reply has more than %d redactions", maxRedactions)
	}
	for given, value := range reply.Headers {
		name, err := checkHeaderName(given)
		if err != nil || hasControl(value) {
			return resolution{}, errors.New("the reply has a header that is malformed or cannot carry a credential")
		}
		resolved.headers = append(resolved.headers, injectedHeader{name: name, value: NewSecret(value)})
		values = append(values, value)
		// An origin may echo the token of "Bearer token" alone.
		if scheme, token, _ := strings.Cut(value, " "); strings.EqualFold(scheme, "Bearer") || strings.EqualFold(scheme, "Basic") {
			forms = append(forms, formsOf(token)...)
		}
	}
	for _, value := range values {
		if strings.TrimSpace(value) == "" || len(value) > maxExchangeValueBytes {
			return resolution{}, fmt.Errorf("the reply has a value that is blank or has more than %d bytes", maxExchangeValueBytes)
		}
		forms = append(forms, formsOf(value)...)
	}
	if totalLength(forms) > maxResolvedFormsBytes {
		return resolution{}, fmt.Errorf("the reply's values and their encodings have more than %d bytes", maxResolvedFormsBytes)
	}
	resolved.secrets = newMatcher(forms)
	return resolved, nil
}
