package policy

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
)

// maxHTTPEntries bounds the "http" list of one rule.
const maxHTTPEntries = 256

// HTTPEntry is one item of a rule's "http" list: requests that the rule lets through.
type HTTPEntry struct {
	RequestPattern

	// Upgrade also lets these requests switch to another protocol, such as WebSocket, which is not read.
	Upgrade bool `json:"upgrade,omitempty"`
}

func (h HTTPEntry) String() string {
	methods, paths := "any method", "any path"
	if len(h.Methods) > 0 {
		methods = strings.Join(h.Methods, ",")
	}
	if len(h.Paths) > 0 {
		paths = strings.Join(h.Paths, " ")
	}
	if h.Upgrade {
		paths += " with upgrades"
	}
	return methods + " on " + paths
}

// MethodOverrideHeaders make many frameworks treat a request as if it had another method.
// They must be removed from every request that an HTTP rule has judged.
var MethodOverrideHeaders = []string{"X-Http-Method-Override", "X-Http-Method", "X-Method-Override"}

// readHTTP reads a rule's "http" field. It returns nil if the rule has none.
func readHTTP(rule object) ([]HTTPEntry, error) {
	items, err := field[[]json.RawMessage](rule, "http", "a list of entries with methods and paths")
	switch {
	case err != nil || items == nil:
		return nil, err
	case len(items) == 0 || len(items) > maxHTTPEntries:
		return nil, rule.errorf("http", "want 1 to %d entries, got %d", maxHTTPEntries, len(items))
	}
	entries := make([]HTTPEntry, len(items))
	for i, raw := range items {
		if entries[i], err = readHTTPEntry(raw, fmt.Sprintf("%s.http[%d]", rule.path, i)); err != nil {
			return nil, err
		}
	}
	return entries, nil
}

func readHTTPEntry(raw json.RawMessage, path string) (entry HTTPEntry, err error) {
	fields, err := readObject(raw, path, "methods", "paths", "upgrade")
	if err != nil {
		return entry, err
	}
	if entry.Upgrade, err = field[bool](fields, "upgrade", "true or false"); err != nil {
		return entry, err
	}
	methods, err := nonEmptyList(fields, "methods")
	if err != nil {
		return entry, err
	}
	paths, err := nonEmptyList(fields, "paths")
	if err != nil {
		return entry, err
	}
	if entry.RequestPattern, err = ParseRequestPattern(methods, paths); err != nil {
		return entry, fmt.Errorf("%s.%w", path, err)
	}
	return entry, nil
}

// nonEmptyList refuses "[]", which one writer means as nothing and another as everything.
func nonEmptyList(fields object, name string) ([]string, error) {
	list, err := stringList(fields, name)
	if err == nil && list != nil && len(list) == 0 {
		err = fields.errorf(name, "the list is empty; leave it out to match everything")
	}
	return list, err
}

// warnAboutLiterals warns of what looks like a wildcard or a query, and matches only itself.
func (p *Policy) warnAboutLiterals(r nameRule) {
	for i, entry := range r.http {
		if slices.ContainsFunc(entry.Methods, func(method string) bool { return strings.ContainsAny(method, "*, |") }) {
			p.warnf("%s.http[%d]: each item of methods is one method, with no wildcard; leave methods out to match all", r.place, i)
		}
		literal := slices.IndexFunc(entry.Paths, func(path string) bool { return strings.ContainsAny(strings.TrimSuffix(path, "*"), "*?") })
		if literal >= 0 {
			p.warnf(`%s.http[%d]: %s is unlikely to match, because only a final "*" is a wildcard and the query is no part of a path`,
				r.place, i, Quote(entry.Paths[literal]))
		}
	}
}

// HasHTTPRules reports whether any rule holds a host to methods and paths.
func (p *Policy) HasHTTPRules() bool { return p.hasHTTP }

// CheckHTTPPorts reports the first HTTP rule with a port on which this pod reads no requests.
func (e Evaluator) CheckHTTPPorts() error {
	for _, r := range e.Policy.nameRules {
		if r.http == nil {
			continue
		}
		if other := r.ports.Without(e.Pod.InterceptedPorts()); len(other) > 0 {
			return fmt.Errorf("%s.ports: a rule with http can have only ports on which requests are read (%s), not %s", r.place, e.Pod.InterceptedPorts(), other)
		}
	}
	return nil
}

// httpVerdict narrows the verdict of an HTTP rule to the ports on which it can be enforced.
// Where there is no such port, or no proxy, the name is denied.
func (e Evaluator) httpVerdict(verdict Verdict) Verdict {
	verdict.Ports = verdict.Ports.Intersect(e.Pod.InterceptedPorts())
	if len(verdict.Ports) == 0 || e.Pod.NamesOnly {
		return Verdict{Reason: ReasonRule, Place: verdict.Place}
	}
	return verdict
}

// CanDecrypt reports whether TLS to a host can be read. If not, an HTTP rule refuses the host's HTTPS.
func (p *Pod) CanDecrypt(host Name) bool {
	_, passedThrough := p.Interception.PassThrough.MatchName(host)
	return p.Interception.HasCA && !passedThrough
}

// Request is what HTTP rules judge of a request.
type Request struct {
	Host    Name
	Port    uint16 // of the connection
	Method  string
	Path    string // as the client sent it: not decoded, and without the query
	Upgrade bool   // it asks to switch to another protocol
}

// RequestVerdict is the decision of the HTTP rules on a request.
type RequestVerdict struct {
	Verdict

	// Cause says why the request is denied. It holds nothing of the request, so the sandbox may be told.
	Cause error
}

// The causes of a denied request, beside ErrAmbiguousPath.
var (
	ErrNoHTTPEntry = errors.New("no http entry of the rule matches this method and path")
	ErrNoUpgrade   = errors.New(`the http entry that matches lacks "upgrade": true`)
	ErrConnect     = errors.New("CONNECT is refused for a host with HTTP rules")
)

// Request judges a request by its host's HTTP rules. If governed is false, the host has none,
// and the verdict is that on its name. An allowed request has the place of the rule whose
// entry matched, and a denied request that of the host's first rule.
func (e Evaluator) Request(r Request) (_ RequestVerdict, governed bool) {
	name := e.Name(r.Host)
	if !name.HTTPOnly {
		return RequestVerdict{Verdict: name}, false
	}
	deny := func(cause error) (RequestVerdict, bool) {
		return RequestVerdict{Verdict{Reason: ReasonRule, Place: name.Place}, cause}, true
	}
	if strings.EqualFold(r.Method, "CONNECT") {
		return deny(ErrConnect)
	}
	// Entries only allow, and match by prefix. So a decoded path without ".." stays under
	// the decoded prefix, and need not be matched again.
	if err := GuardPath(r.Path, nil); err != nil {
		return deny(err)
	}
	cause := ErrNoHTTPEntry
	for _, rule := range e.Policy.rulesFor(r.Host) {
		for _, entry := range rule.http {
			switch {
			case !rule.openPorts().Contains(r.Port) || !entry.Matches(r.Method, r.Path):
			case r.Upgrade && !entry.Upgrade:
				cause = ErrNoUpgrade
			default:
				name.Place = rule.place
				return RequestVerdict{Verdict: name}, true
			}
		}
	}
	return deny(cause)
}
