package intercept

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"
	"unicode"

	"fastlet-egress/internal/budget"
	"fastlet-egress/internal/credentials"
	"fastlet-egress/internal/events"
	"fastlet-egress/internal/policy"
)

const (
	// callCost is a request in flight: a buffer and a writer each way, two small heads and a goroutine.
	callCost = 4*bufferSize + 4*smallHead

	// largeHeadCost is the most that a head takes as text, as a header and with its placeholders replaced.
	largeHeadCost = 4 * maxHead
)

// request is what HTTP/1 and HTTP/2 requests have in common.
type request struct {
	method    string
	target    string // raw
	authority string // Host or :authority
	header    http.Header
	body      io.Reader
	length    int64 // negative if it is unknown
}

// call is one request and what has been decided about it. Its steps are start, judge and inject. From
// inject on, the request may hold secrets, so events and errors use only what was noted before.
type call struct {
	*session
	request

	to       Target
	prefix   string // the scheme and authority of an absolute target
	upgrade  bool
	bound    bool                   // the vault has a binding for the host
	match    *credentials.Injection // nil if the request gets no secret
	redactor credentials.Redactor

	event   events.Event
	notable bool // an HTTP rule has judged the request

	charged atomic.Int64
}

func (s *session) newCall() *call {
	s.requests.Add(1)
	return &call{session: s, event: events.Event{Kind: events.Request, Name: s.serverName}}
}

func (c *call) start() error {
	if limit := c.cfg.MaxRequests; limit > 0 && c.requests.Load() > int64(limit) {
		return Busy(fmt.Errorf("the proxy is at its limit of %d requests in flight", limit))
	}
	if err := c.charge(callCost); err != nil {
		return err
	}
	c.gate.Pace(requestWork)
	return nil
}

// charge takes memory until the call is released.
func (c *call) charge(amount budget.Bytes) error {
	err := c.gate.Charge(amount)
	if err == nil {
		c.charged.Add(int64(amount))
	}
	return err
}

func (c *call) release() {
	c.gate.Release(budget.Bytes(c.charged.Swap(0)))
	c.requests.Add(-1)
}

func (c *call) chargeLargeHead() error { return c.charge(largeHeadCost) }

// judge applies the policy and the vault of this moment. It changes nothing that holds a secret.
func (c *call) judge() error {
	c.event.Method = c.method
	if strings.EqualFold(c.method, http.MethodConnect) {
		return &Refusal{status: http.StatusForbidden, text: "CONNECT is refused on a connection whose requests are read", rule: ruleMalformed, closes: true}
	}
	pathAndQuery, err := c.judgeHost()
	if err != nil {
		return err
	}
	rules := c.to.Rules
	c.to.Rules = policy.Evaluator{} // a long reply must not keep a replaced revision, with its feeds, in memory
	path, _, _ := strings.Cut(pathAndQuery, "?")
	c.upgrade = c.header["Upgrade"] != nil
	port := c.to.Relay.Destination.Port()
	judged := policy.Request{Host: c.to.Relay.Name, Port: port, Method: c.method, Path: path, Upgrade: c.upgrade}
	verdict, governed := rules.Request(judged)
	if governed {
		if !verdict.Allowed {
			return &Refusal{status: http.StatusForbidden, text: DenialText(verdict.Verdict) + ": " + verdict.Cause.Error(), rule: verdict.Rule()}
		}
		c.notable, c.event.Rule = true, verdict.Rule()
		removeOverrides(c.header)
		removeNamedHopByHop(c.header)
	}
	if c.upgrade {
		c.gate.NoteUpgrade(judged)
	}

	// Over TLS, the origin proves only the name that the client wrote.
	host := c.to.Relay.Name
	if c.secure {
		host = c.to.Host
	}
	vault := c.gate.Vault()
	c.bound = vault != nil && host != "" && vault.Binds(c.secure, host)
	if !c.bound {
		return nil
	}
	c.redactor = vault.Redactor()
	if c.cfg.RedactBodies {
		askForPlainBody(c.header)
	}
	if !rules.Name(host).Allowed {
		return nil // only its address is allowed
	}
	if authority, _, _ := splitTarget(c.target); authority != "" {
		scheme, _, _ := strings.Cut(c.target, "://")
		c.prefix = scheme + "://" + authority
	}
	c.match, err = vault.Match(c.credentialRequest(pathAndQuery))
	return vaultRefusal(err)
}

// judgeHost returns the target without any scheme and authority.
func (c *call) judgeHost() (pathAndQuery string, err error) {
	authority, pathAndQuery, err := splitTarget(c.target)
	if err != nil {
		return "", Malformed(err)
	}
	c.event.Path, _, _ = strings.Cut(pathAndQuery, "?")
	absolute := authority != ""
	disagree := absolute && c.authority != "" && !strings.EqualFold(hostOf(authority), hostOf(c.authority))
	// We would map a host outside ASCII to a name, while the origin might give it to its default site.
	if disagree || strings.ContainsFunc(authority+c.authority, func(r rune) bool { return r > unicode.MaxASCII }) {
		return "", Malformed(errBadHost)
	}
	if !absolute {
		authority = c.authority
	}
	if c.secure {
		if name, _ := policy.ParseName(hostOf(authority)); name != c.serverName {
			return "", &Refusal{status: http.StatusMisdirectedRequest, text: "the request's host is not the one that this TLS connection was made for", rule: ruleMisdirected}
		}
	}
	c.to, err = c.gate.Judge(authority, absolute && !c.secure)
	c.event.Name, c.event.Rule = c.to.Relay.Name, c.to.Verdict.Rule()
	return pathAndQuery, err
}

func hostOf(authority string) string {
	if host, port, err := net.SplitHostPort(authority); err == nil && strings.Trim(port, "0123456789") == "" {
		return host
	}
	return strings.Trim(authority, "[]")
}

// removeNamedHopByHop keeps a proxy in front of the origin from removing the fields that
// Connection names. Without its length a body would become a request, and a credential could be stripped.
func removeNamedHopByHop(header http.Header) {
	removeTokens(header, "Connection", func(token string) bool {
		return !slices.Contains([]string{"", "close", "keep-alive", "upgrade", "te"}, token)
	})
}

func removeOverrides(header http.Header) {
	for name := range header {
		// CGI and its heirs read "_" as "-".
		if slices.Contains(policy.MethodOverrideHeaders, http.CanonicalHeaderKey(strings.ReplaceAll(name, "_", "-"))) {
			delete(header, name)
		}
	}
}

// askForPlainBody keeps a secret from coming back compressed, or in ranges that each hold a part of it.
func askForPlainBody(header http.Header) {
	for _, name := range []string{"Range", "If-Range", "Request-Range"} {
		delete(header, name)
	}
	for _, name := range []string{"Accept-Encoding", "Grpc-Accept-Encoding"} {
		if header[name] != nil {
			header.Set(name, "identity")
		}
	}
}

func (c *call) credentialRequest(pathAndQuery string) credentials.Request {
	r := credentials.Request{TLS: c.secure, Host: c.to.Relay.Name, Port: c.to.Relay.Destination.Port(), Method: c.method, Target: pathAndQuery, Header: c.header}
	if c.secure {
		r.Host = c.to.Host
	}
	return r
}

// vaultRefusal keeps the cause for the event, and gives the sandbox only the vault's fixed text.
func vaultRefusal(err error) error {
	r, ok := errors.AsType[*credentials.Refusal](err)
	if !ok {
		return err
	}
	refusal := &Refusal{status: r.Status, text: r.Text, detail: err.Error(), rule: ruleVault}
	if r.Status == http.StatusProxyAuthRequired {
		refusal.rule = "" // a resolver has failed, which is nobody's decision
	}
	return refusal
}

func (c *call) needsBody() bool { return c.match != nil && c.match.WantsBody(c.header, c.length) }

// inject puts the secrets in. It reports whether it has replaced the body, which then has a known length.
func (c *call) inject() (rewritten bool, err error) {
	if c.match == nil {
		return false, nil
	}
	c.event.Bindings = c.match.Bindings()
	removeNamedHopByHop(c.header)
	needsBody := c.needsBody()
	_, pathAndQuery, _ := splitTarget(c.target) // judge has checked it
	r := c.credentialRequest(pathAndQuery)
	if err := c.match.Resolve(c.ctx, c.uid, r, c.gate.Vault); err != nil {
		return false, vaultRefusal(err)
	}
	if resolved := budget.Bytes(c.match.HeapBytes()); resolved > 0 {
		if err := c.charge(resolved); err != nil {
			return false, err
		}
	}
	c.redactor = c.match.Redactor()
	if err := c.match.RewriteHead(&r); err != nil {
		return false, vaultRefusal(err)
	}
	if r.Target != pathAndQuery {
		c.target = c.prefix + r.Target
	}
	if !needsBody {
		return false, nil
	}
	return c.substituteBody()
}

// substituteBody reads the body, and charges for it as it grows. A body that is too large goes on unchanged.
func (c *call) substituteBody() (rewritten bool, err error) {
	const step, copies = 64 << 10, 3 // the text, the room that it has grown into, and the result
	var text strings.Builder
	for ended := false; !ended && text.Len() <= credentials.MaxBodyBytes; {
		if err := c.charge(copies * step); err != nil {
			return false, err
		}
		_, err := io.CopyN(&text, searchedBody{c.body, c.gate}, step)
		ended = errors.Is(err, io.EOF)
		if err != nil && !ended {
			return false, clientFailed(err)
		}
	}
	if err := c.charge(credentials.MaxBodyGrowth); err != nil {
		return false, err
	}
	replaced, err := c.match.RewriteBody(c.header, text.String())
	unused := budget.Bytes(credentials.MaxBodyGrowth - max(len(replaced)-text.Len(), 0))
	c.charged.Add(-int64(unused))
	c.gate.Release(unused)
	if err != nil {
		return false, vaultRefusal(err)
	}
	if replaced == text.String() {
		c.body = io.MultiReader(strings.NewReader(replaced), c.body)
		return false, nil
	}
	c.length = int64(len(replaced))
	c.body = strings.NewReader(replaced)
	return true, nil
}

var errCompressed = errors.New("its reply is compressed, so secrets in it could not be hidden")

func (c *call) redactsBodies() bool { return c.bound && c.cfg.RedactBodies }

func (c *call) redactBody(body io.Reader) io.Reader {
	return c.redactor.Body(searchedBody{body, c.gate})
}

func (c *call) checkRedactable(header http.Header, hasBody bool) error {
	if !hasBody || !c.redactsBodies() {
		return nil
	}
	for _, coding := range slices.Concat(header["Content-Encoding"], header["Transfer-Encoding"], header["Grpc-Encoding"]) {
		if !strings.EqualFold(coding, "identity") && !strings.EqualFold(coding, "chunked") {
			return errCompressed
		}
	}
	return nil
}

func (c *call) redactHeader(header http.Header) {
	if c.bound {
		c.redactor.Header(header)
	}
}

// redactHead covers the reason phrase too.
func (c *call) redactHead(h *head) {
	c.redactHeader(h.header)
	const versionAndStatus = len("HTTP/1.1 200")
	if c.bound && len(h.line) > versionAndStatus {
		h.line = h.line[:versionAndStatus] + c.redactor.Text(h.line[versionAndStatus:])
	}
}

// recordReply records a request that an HTTP rule has judged, or that has carried a secret.
func (c *call) recordReply(status int) {
	c.event.Allowed, c.event.Status = true, status
	if c.notable || c.match != nil {
		c.gate.Record(c.event)
	}
}

// recordCutOff records a reply whose body the origin has broken off.
func (c *call) recordCutOff(err error) {
	if err != nil && !is[writeError](err) && !errors.Is(err, net.ErrClosed) {
		event := c.event
		event.Error = originFailed(err).text
		c.gate.Record(event)
	}
}

func (c *call) recordRefusal(r *Refusal) {
	event := c.event
	event.Status, event.Allowed, event.Error = r.status, r.rule == "", r.text
	if r.detail != "" {
		event.Error = r.detail
	}
	if r.rule != "" {
		event.Rule = r.rule
	}
	c.gate.Record(event)
}
