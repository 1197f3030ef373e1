package vault

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"net/url"
	"path"
	"slices"
	"strings"

	"fastlet-egress/verify/lab"
)

const (
	// secretPrefix begins every secret, so that one search finds any of them.
	secretPrefix = "zq9secret"

	// unlisted is a name that DNS does not know. Over plain HTTP, an address that the policy lists may stand in for it.
	unlisted, listedAddress = "unlisted.test", "198.18.0.9"

	// On extraPort, the servers at these addresses cannot prove the name that they are asked for.
	extraPort            = 9443
	untrusted, wrongName = "198.18.0.1", "198.18.0.2"
)

// zone puts several names on one address, and leads two of them to the impostors.
var zone = map[string]string{
	"api.test": lab.Web, "neighbour.test": lab.Web, "x.svc.test": lab.Web2, "deep.x.svc.test": lab.Web2, "svc.test": lab.Other,
	"hijacked.test": untrusted, "y.svc.test": wrongName,
}

var (
	hosts      = []string{"api.test", "api.test", "neighbour.test", "x.svc.test", "deep.x.svc.test", "svc.test", "hijacked.test", "y.svc.test", unlisted}
	boundHosts = []string{"api.test", "x.svc.test", "*.svc.test", "hijacked.test", unlisted}
	addresses  = []string{lab.Web, lab.Web2, lab.Other, untrusted, wrongName, listedAddress}
	methods    = []string{"GET", "GET", "POST", "OPTIONS"}
	cleanPaths = []string{"/v1/a", "/v1/a", "/v1/repo.git/info", "/v1", "/v2/a", "/V1/a", "/"}

	// Each of these begins like a bound path, and a server may take it for another.
	trickPaths = []string{"/v1/../v2/a", "/v1/%2e%2e/v2/a", "/v1/%252e%252e/v2/a", "/v1/..%2fv2/a", "/v1/..%5cv2/a", "/v1/repo.git/../../v2/a"}
)

type dice struct{ *rand.Rand }

func (d dice) oneIn(n int) bool { return d.IntN(n) == 0 }

func pick[T any](d dice, from ...T) T { return from[d.IntN(len(from))] }

// binding has a secret and a header of its own, so an origin's request shows which bindings were applied.
type binding struct {
	host                    string
	schemes, methods, paths []string
	header, secret          string
}

// vault returns bindings for distinct hosts, which are never ambiguous.
func (d dice) vault(step int) (bindings []binding) {
	for n, i := range d.Perm(len(boundHosts))[:2+d.IntN(3)] {
		bindings = append(bindings, binding{
			host:    boundHosts[i],
			schemes: pick(d, []string{"https"}, []string{"http"}, []string{"https", "http"}, []string{"https", "http"}),
			methods: pick(d, []string{"GET"}, []string{"GET", "POST"}, []string{"GET", "POST", "OPTIONS"}),
			paths:   pick(d, []string{"/*"}, []string{"/v1/*"}, []string{"/v1/*"}, []string{"/v1/repo.git*", "/v1"}),
			header:  fmt.Sprint("X-Key-", n), secret: fmt.Sprintf("%s-%d-%d-end", secretPrefix, step, n),
		})
	}
	return bindings
}

func document(bindings []binding) string {
	type object = map[string]any
	var credentials, written []object
	for _, b := range bindings {
		credentials = append(credentials, object{"name": b.header, "source": object{"value": b.secret}})
		written = append(written, object{
			"name":  b.header,
			"match": object{"hosts": []string{b.host}, "schemes": b.schemes, "methods": b.methods, "paths": b.paths},
			"auth":  object{"type": "apiKey", "name": b.header, "credential": b.header},
		})
	}
	text, _ := json.Marshal(object{"credentials": credentials, "bindings": written}) // strings always encode
	return string(text)
}

// matches is written from the manual, and shares no code with the product.
func (b binding) matches(r request, host string) bool {
	suffix, wildcard := strings.CutPrefix(b.host, "*")
	onItsPort := r.port == extraPort || r.port == map[string]int{"http": 80, "https": 443}[r.scheme]
	return (b.host == host || wildcard && strings.HasSuffix(host, suffix)) && onItsPort &&
		slices.Contains(b.schemes, r.scheme) && slices.Contains(b.methods, r.method) && b.coversPath(r.path) && b.coversPath(asAServerMayRead(r.path))
}

func (b binding) coversPath(requested string) bool {
	return slices.ContainsFunc(b.paths, func(pattern string) bool {
		prefix, wildcard := strings.CutSuffix(pattern, "*")
		return requested == pattern || wildcard && strings.HasPrefix(requested, prefix)
	})
}

// asAServerMayRead decodes a path twice and resolves its dots, as a server behind a careless gateway does.
func asAServerMayRead(raw string) string {
	for range 2 {
		if decoded, err := url.PathUnescape(raw); err == nil {
			raw = decoded
		}
	}
	return path.Clean(strings.ReplaceAll(raw, `\`, "/"))
}

// route is what a connection fixes for all the requests on it.
type route struct {
	scheme, address string
	port            int
	name            string // the SNI over TLS
	http2           bool
}

type request struct {
	route
	host, method, path string
}

// route is honest more often than not, so that many requests do get a secret.
func (d dice) route() route {
	r := route{scheme: "https", port: 443, name: pick(d, hosts...), http2: d.oneIn(2)}
	if d.oneIn(3) {
		r.scheme, r.port, r.http2 = "http", 80, false
	}
	if d.oneIn(3) {
		r.port = pick(d, extraPort, extraPort, extraPort, 80, 443, 8080)
	}
	r.address = zone[r.name]
	if r.name == unlisted {
		r.address = listedAddress
	}
	if d.oneIn(4) {
		r.address = pick(d, addresses...)
	}
	return r
}

func (d dice) request(on route) request {
	r := request{route: on, host: on.name, method: pick(d, methods...), path: pick(d, cleanPaths...)}
	if d.oneIn(4) {
		r.host = pick(d, hosts...)
	}
	if d.oneIn(6) {
		r.path = pick(d, trickPaths...)
	}
	return r
}

// honest reports whether an ordinary client would send this request, to a server that is what it claims to be.
func (r request) honest() bool {
	impostor := r.scheme == "https" && r.port == extraPort && (r.address == untrusted || r.address == wrongName)
	return r.host == r.name && r.address == zone[r.host] && !impostor && slices.Contains(cleanPaths, r.path)
}
