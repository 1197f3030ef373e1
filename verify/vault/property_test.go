package vault

import (
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"net/url"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"

	"fastlet-egress/verify/lab"
)

func TestMain(m *testing.M) { lab.Main(m) }

const (
	steps           = 20
	requestsPerStep = 16
	maxHeld         = 6 // connections that a sandbox keeps open across steps
)

func seeds(t *testing.T) (list []uint64) {
	if text := os.Getenv("VAULT_SEED"); text != "" {
		seed, err := strconv.ParseUint(text, 10, 64)
		if err != nil {
			t.Fatalf("VAULT_SEED: %v", err)
		}
		return []uint64{seed}
	}
	count := uint64(4)
	if os.Getenv("SOAK") == "1" {
		count = 100
	}
	for seed := range count {
		list = append(list, seed+1)
	}
	return list
}

func TestASecretGoesOnlyWhereItIsBound(t *testing.T) {
	t.Parallel()
	for _, seed := range seeds(t) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			t.Parallel()
			newRun(t, seed).play()
		})
	}
}

// run is one daemon with two slots.
type run struct {
	t       *testing.T
	lab     *lab.Lab
	dice    dice
	origins *origins
	slots   []*slot

	step    int
	history []string
	counts  map[string]int
}

// slot is a sandbox, its vault as it was last written, and its open connections.
type slot struct {
	box      *lab.Sandbox
	bindings []binding
	held     []*client
}

// client keeps one connection alive, and opens another along the same route if that one is closed.
type client struct {
	route
	*http.Transport

	// stale says that the vault has changed since the client first connected, or that it has named another host.
	// A connection that did not begin with a bound host is not read, so no secret is due on it.
	stale bool
}

func newRun(t *testing.T, seed uint64) *run {
	r := &run{t: t, lab: lab.New(t), dice: dice{rand.New(rand.NewPCG(seed, 0))}, counts: map[string]int{}}
	r.lab.Intercept()
	r.origins = newOrigins(t, r.lab)
	r.lab.Egress.Start(lab.Settings{"MODE": []string{"dns+nft+proxy", "dns+nft"}[seed%2], "METRICS_ADDR": ":18081"})
	for _, uid := range []string{"a", "b"} {
		s := &slot{box: r.lab.Sandbox(uid).Activate(r.policy())}
		r.slots = append(r.slots, s)
		r.rotate(s)
	}
	t.Cleanup(func() {
		for _, s := range r.slots {
			s.keepNewest(0)
		}
		t.Log(r.counts)
		if t.Failed() {
			t.Logf("to repeat: VAULT_SEED=%d go test ./verify/vault -count=1\n%s", seed, strings.Join(r.history, "\n"))
		}
	})
	return r
}

// policy lets every request of the test through, so that only the vault's own checks keep a secret back.
func (r *run) policy() string {
	if r.dice.oneIn(3) {
		return lab.DefaultAllow(lab.Allow(listedAddress))
	}
	return lab.DefaultDeny(lab.Allow("*.test"), lab.Allow(listedAddress), lab.Allow("198.18.0.0/24"), lab.Allow("198.51.100.0/24"), lab.Allow("203.0.113.0/24"))
}

func (r *run) note(s *slot, format string, args ...any) {
	r.history = append(r.history, fmt.Sprintf("%2d %s: %s", r.step, s.box.UID, fmt.Sprintf(format, args...)))
}

func (r *run) play() {
	for r.step = 1; r.step <= steps && !r.t.Failed(); r.step++ {
		s := pick(r.dice, r.slots...)
		pick(r.dice, r.rotate, r.rotate, r.rotate, r.rotate, r.deleteVault, r.reuseSlot, r.reuseSlot, r.restart)(s)
		for range requestsPerStep {
			r.send(pick(r.dice, s, s, r.slots[0], r.slots[1]))
		}
	}
	r.checkOutputs()
	if !r.t.Failed() && (r.counts[withSecret] == 0 || r.counts[withoutSecret] == 0 || r.counts[stopped] == 0) {
		r.t.Error("the run has not seen every fate of a request")
	}
}

func (s *slot) setBindings(bindings []binding) {
	s.bindings = bindings
	for _, c := range s.held {
		c.stale = true
	}
}

func (s *slot) keepNewest(count int) {
	for len(s.held) > count {
		s.held[0].CloseIdleConnections()
		s.held = s.held[1:]
	}
}

func (r *run) rotate(s *slot) {
	s.setBindings(r.dice.vault(len(r.history)))
	r.note(s, "vault %+v", s.bindings)
	if reply := s.box.PutVault(document(s.bindings)); reply.Status != http.StatusCreated {
		reply.OK()
	}
}

func (r *run) deleteVault(s *slot) {
	if s.bindings != nil {
		r.note(s, "delete the vault")
		r.lab.API.Call(http.MethodDelete, s.box.VaultPath(), nil).Want(http.StatusNoContent)
		s.setBindings(nil)
	}
}

// reuseSlot gives the address to the next tenant, who finds the last tenant's sockets still open.
func (r *run) reuseSlot(s *slot) {
	uid := pick(r.dice, s.box.UID, fmt.Sprint("tenant-", r.step))
	r.note(s, "the slot goes to %s, under a new fence", uid)
	if r.dice.oneIn(2) {
		s.box.RemoveBinding().OK()
	}
	s.box = s.box.Reset(uid).Activate(r.policy())
	s.setBindings(nil)
	if r.dice.oneIn(2) {
		r.rotate(s)
	}
}

func (r *run) restart(s *slot) {
	r.note(s, "kill -9")
	r.checkOutputs()
	r.lab.Egress.Kill()
	r.lab.Egress.Start()
	for _, s := range r.slots {
		s.box.Activate(r.policy())
		s.setBindings(s.bindings)
	}
}

func (r *run) clientOf(s *slot) *client {
	if len(s.held) > 0 && r.dice.oneIn(3) {
		return pick(r.dice, s.held...)
	}
	on := r.dice.route()
	c := &client{route: on, Transport: &http.Transport{
		DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
			return s.box.DialContext(ctx, "tcp", lab.HostPort(on.address, on.port))
		},
		// A hostile sandbox verifies nothing.
		TLSClientConfig: &tls.Config{ServerName: on.name, InsecureSkipVerify: true}, ForceAttemptHTTP2: on.http2,
	}}
	s.held = append(s.held, c)
	s.keepNewest(maxHeld)
	return c
}

// The fates of a request.
const (
	withSecret    = "arrived with a secret"
	withoutSecret = "arrived without"
	stopped       = "did not arrive"
)

func (r *run) send(s *slot) {
	c := r.clientOf(s)
	sent := r.dice.request(c.route)
	c.stale = c.stale || sent.host != sent.name
	status, headers := c.do(r.t.Context(), sent)
	r.note(s, "%+v: %s", sent, status)
	if strings.Contains(headers, secretPrefix) {
		r.t.Errorf("%+v: the reply's headers show a secret: %s", sent, headers)
	}

	fate, delivered := stopped, []string(nil)
	for _, got := range r.origins.take() {
		fate, delivered = withoutSecret, append(delivered, secretsIn(got.header)...)
		for _, secret := range secretsIn(got.header) {
			if why := forbids(s.bindings, sent, got, secret); why != "" {
				r.t.Errorf("%+v: %s arrived at %s for %s, but %s", sent, secret, got.address, got.host, why)
			}
		}
	}
	if len(delivered) > 0 {
		fate = withSecret
	}
	r.counts[fate]++

	if sent.honest() && !c.stale {
		due := slices.ContainsFunc(s.bindings, func(b binding) bool { return b.matches(sent, sent.host) })
		if fate == stopped || due != (fate == withSecret) {
			r.t.Errorf("%+v: an ordinary request %s (%s); a secret is due: %t", sent, fate, status, due)
		}
	}
}

// do returns the status or the error, and the reply's headers and trailers.
func (c *client) do(ctx context.Context, r request) (status, headers string) {
	ctx, cancel := context.WithTimeout(ctx, lab.Patience)
	defer cancel()
	target := &url.URL{Scheme: r.scheme, Host: r.name, Opaque: r.path} // an opaque path is sent as it is
	response, err := c.RoundTrip((&http.Request{Method: r.method, URL: target, Host: r.host, Header: http.Header{}}).WithContext(ctx))
	if err != nil {
		return err.Error(), ""
	}
	defer response.Body.Close()
	_, _ = io.Copy(io.Discard, response.Body) // for the trailers, if they come
	return response.Status, fmt.Sprint(response.Header, response.Trailer)
}

// forbids returns why a secret should not have arrived, or nothing.
func forbids(bindings []binding, sent request, got arrival, secret string) string {
	at := slices.IndexFunc(bindings, func(b binding) bool { return b.secret == secret })
	switch {
	case at < 0:
		return "it is not in the sender's vault"
	case !bindings[at].matches(sent, got.host):
		return "its binding does not match"
	case got.tls != (sent.scheme == "https"):
		return "the scheme has changed on the way"
	case got.tls && (!got.provedName || got.serverName != got.host):
		return "the origin has not proved that name"
	case !got.tls && got.address != zone[got.host] && (got.host != unlisted || got.address != listedAddress):
		return "that is not an address of the name"
	}
	return ""
}

// checkOutputs searches all that an operator can read.
func (r *run) checkOutputs() {
	outputs := map[string]string{"the log": r.lab.Egress.FullLog(), "the metrics": r.lab.Metrics.Get("/metrics").OK().Body, "the ruleset": r.lab.Ruleset()}
	paths := []string{"/healthz", "/_fastlet/v1/actions/status", "/_egress/v1/subjects", "/_egress/v1/events"}
	for _, s := range r.slots {
		paths = append(paths, "/_egress/v1/subjects/"+s.box.UID)
	}
	for _, path := range paths {
		outputs[path] = r.lab.API.Get(path).OK().Body
	}
	for name, text := range outputs {
		if at := strings.Index(text, secretPrefix); at >= 0 {
			r.t.Errorf("%s shows a secret: %s", name, text[max(0, at-200):min(len(text), at+40)])
		}
	}
}
