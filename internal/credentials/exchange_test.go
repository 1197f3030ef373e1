package credentials

import (
	"context"
	"crypto/ed25519"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/golang-jwt/jwt/v5"
	"github.com/prometheus/client_golang/prometheus/testutil"

	"fastlet-egress/internal/policy"
)

// patience is the timeout of calls that should succeed.
const patience = 20 * time.Second

const signed = `{"headers":{"authorization":"Bearer s3cret"},"redactions":{"id":["nonce 1"]}}`

func replying(body string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "application/json; charset=utf-8")
		_, _ = io.WriteString(w, body)
	}
}

// serveUnix returns the endpoint of a resolver on a Unix socket.
func serveUnix(t *testing.T, handle http.HandlerFunc) string {
	dir, err := os.MkdirTemp("", "") // t.TempDir can be too long for a socket's path
	must(t, err)
	t.Cleanup(func() { os.RemoveAll(dir) })
	path := filepath.Join(dir, "s")
	listener, err := net.Listen("unix", path)
	must(t, err)
	server := &httptest.Server{Listener: listener, Config: &http.Server{Handler: handle}}
	server.Start()
	t.Cleanup(server.Close)
	return "unix://" + path
}

func exchangeVault(x *Exchanger, endpoint string) (*Vault, error) {
	return tryCompile(fmt.Sprintf(`{"credentials":[{"name":"signer","source":{"type":"exchange","endpoint":%q}}],"bindings":[%s]}`,
		endpoint, bindingOf("api", onAPI+`,"schemes":["https","http"]`, `"credential":"signer"`)), Options{SubjectName: "fsb-1", Exchanger: x})
}

func resolving(t *testing.T, cfg ExchangerConfig, endpoint string) *Vault {
	if cfg.Timeout == 0 {
		cfg.Timeout = patience
	}
	v, err := exchangeVault(newExchanger(t, cfg), endpoint)
	must(t, err)
	return v
}

func resolve(ctx context.Context, v *Vault, uid string, r Request) (*Injection, error) {
	in, err := v.Match(r)
	if err != nil {
		return nil, err
	}
	return in, in.Resolve(ctx, uid, r, func() *Vault { return v })
}

func wantExchangeFailure(t *testing.T, err error, cause string) {
	t.Helper()
	wantError(t, err, ErrExchangeFailed.Text)
	if !errors.Is(err, ErrExchangeFailed) || !strings.Contains(err.Error(), cause) {
		t.Errorf("got %v, want the cause %q", err, cause)
	}
}

func TestAResolverGivesTheHeaders(t *testing.T) {
	asked := make(chan string, 1)
	v := resolving(t, ExchangerConfig{}, serveUnix(t, func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		asked <- fmt.Sprint(r.Method, " ", r.URL, " ", r.Header.Get("Content-Type"), " ", string(body))
		replying(signed)(w, r)
	}))
	r := get("/v1/x?a=1")
	r.Header = http.Header{"Accept": {"*/*"}, "Connection": {"x-hop"}, "X-Hop": {"1"}, "Expect": {"100-continue"}, "Proxy-Authorization": {"x"}}
	in, err := resolve(t.Context(), v, "a", r)
	must(t, err)
	must(t, in.RewriteHead(&r))
	same(t, <-asked, `POST /resolve application/json {"subject":"fsb-1","credential":"signer","binding":"api",`+
		`"destination":{"scheme":"https","authority":"api.test:443","sni":"api.test"},"request":{"method":"GET","host":"api.test","path":"/v1/x?a=1","headers":{"accept":"*/*"}}}`)
	same(t, r.Header["Authorization"], []string{"Bearer s3cret"})

	reply := http.Header{"Authorization": {"anything"}, "Echo": {"s3cret, nonce%201"}}
	in.Redactor().Header(reply)
	same(t, reply, http.Header{"Echo": {"[REDACTED], [REDACTED]"}})
}

func TestBadRepliesFail(t *testing.T) {
	var many []string
	for i := range maxReplyHeaders + 1 {
		many = append(many, fmt.Sprintf(`"x-%d":"s3cret"`, i))
	}
	handlers := []http.HandlerFunc{
		func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, signed) }, // not typed as JSON
		func(w http.ResponseWriter, r *http.Request) {
			if r.URL.Path == "/resolve" {
				w.Header().Set("Location", "/elsewhere")
				w.WriteHeader(http.StatusTemporaryRedirect)
			}
			replying(signed)(w, r)
		},
		func(w http.ResponseWriter, r *http.Request) {
			_, _ = io.ReadAll(r.Body)
			conn, _, _ := http.NewResponseController(w).Hijack()
			_, _ = io.WriteString(conn, "s3cret\r\n\r\n")
			conn.Close()
		},
	}
	for _, body := range []string{
		`s3cret`, `{}`, `{"headers":{"a":""}}`, `{"headers":{"a":null}}`, `{"headers":{"a":"s3cret\r\nb: 1"}}`, `{"headers":{"host":"s3cret"}}`,
		`{"headers":{"a":"1","A":"2"}}`, `{"headers":{"a":"1"},"s3cret":1}`, `{"headers":{"a":"1"},"redactions":{"a":[""]}}`,
		`{"headers":{` + strings.Join(many, ",") + `}}`, `{"headers":{"a":"` + strings.Repeat("x", maxExchangeValueBytes+1) + `"}}`,
		`{"headers":{"a":"1"},"redactions":{"a":[` + strings.Repeat(`"x",`, maxRedactions) + `"x"]}}`, signed + strings.Repeat(" ", maxExchangeBytes),
	} {
		handlers = append(handlers, replying(body))
	}
	for _, handle := range handlers {
		_, err := resolve(t.Context(), resolving(t, ExchangerConfig{}, serveUnix(t, handle)), "a", get("/"))
		wantExchangeFailure(t, err, `credential "signer"`)
	}
}

func TestRequestsThatNoResolverIsAskedAbout(t *testing.T) {
	v := resolving(t, ExchangerConfig{}, serveUnix(t, func(http.ResponseWriter, *http.Request) { t.Error("the resolver was asked") }))
	plain, repeated, long := get("/"), get("/"), get("/")
	plain.TLS, plain.Port = false, 80
	repeated.Header["Accept"] = []string{"a", "b"}
	long.Header.Set("Accept", strings.Repeat("x", maxExchangeValueBytes+1))
	for cause, r := range map[string]Request{"needs TLS": plain, "repeats": repeated, "or one of more": long, "head has more": get("/" + strings.Repeat("x", maxExchangeBytes))} {
		_, err := resolve(t.Context(), v, "a", r)
		wantExchangeFailure(t, err, cause)
	}
}

func TestAChangeDuringTheCallFailsIt(t *testing.T) {
	endpoint := serveUnix(t, replying(signed))
	v := resolving(t, ExchangerConfig{}, endpoint)
	for current, holds := range map[*Vault]bool{nil: false, vaultOf(t): false, resolving(t, ExchangerConfig{}, endpoint+"2"): false, resolving(t, ExchangerConfig{}, endpoint): true} {
		in, err := v.Match(get("/"))
		must(t, err)
		err = in.Resolve(t.Context(), "a", get("/"), func() *Vault { return current })
		if holds {
			must(t, err)
		} else {
			wantExchangeFailure(t, err, "changed meanwhile")
		}
	}
}

func TestASilentResolverTimesOut(t *testing.T) {
	v := resolving(t, ExchangerConfig{Timeout: 50 * time.Millisecond}, serveUnix(t, func(http.ResponseWriter, *http.Request) { <-t.Context().Done() }))
	_, err := resolve(t.Context(), v, "a", get("/"))
	wantExchangeFailure(t, err, "no reply in time")
	same(t, testutil.ToFloat64(v.options.Exchanger.outcomes.WithLabelValues(outcomeTimeout)), 1)
}

func TestOneSubjectsCallsQueueAndLeaveRoomForAnother(t *testing.T) {
	const concurrency, flood = 8, 20
	arrived, release := make(chan struct{}, flood), make(chan struct{})
	v := resolving(t, ExchangerConfig{MaxConcurrency: concurrency}, serveUnix(t, func(w http.ResponseWriter, r *http.Request) {
		if body, _ := io.ReadAll(r.Body); strings.Contains(string(body), "/slow") {
			arrived <- struct{}{}
			<-release
		}
		replying(signed)(w, r)
	}))
	var calls sync.WaitGroup
	for range flood {
		calls.Go(func() {
			if _, err := resolve(t.Context(), v, "noisy", get("/slow")); err != nil {
				t.Error(err)
			}
		})
	}
	for range concurrency / 2 {
		<-arrived
	}
	if _, err := resolve(t.Context(), v, "quiet", get("/")); err != nil || len(arrived) > 0 {
		t.Errorf("the quiet subject got %v, and the noisy one made %d calls too many", err, len(arrived))
	}
	close(release)
	calls.Wait()
}

func TestAnHTTPSResolverGetsAProof(t *testing.T) {
	public, private, err := ed25519.GenerateKey(nil)
	must(t, err)
	var asked atomic.Pointer[http.Request]
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		asked.Store(r)
		replying(signed)(w, r)
	}))
	server.Config.ErrorLog = log.New(io.Discard, "", 0)
	server.StartTLS()
	defer server.Close()
	cfg := ExchangerConfig{
		Allow: []string{server.URL}, SigningKey: private, KeyID: "pool:v1", Tokens: map[string]Secret{server.URL: NewSecret("older")}, Roots: x509.NewCertPool(),
	}
	_, err = resolve(t.Context(), resolving(t, cfg, server.URL), "a", get("/"))
	wantExchangeFailure(t, err, "certificate")

	cfg.Roots.AddCert(server.Certificate())
	_, err = resolve(t.Context(), resolving(t, cfg, server.URL+"/team/"), "a", get("/"))
	must(t, err)
	r, claims := asked.Load(), new(jwt.RegisteredClaims)
	proof, err := jwt.ParseWithClaims(r.Header.Get("OpenSandbox-Egress-Credential"), claims, func(*jwt.Token) (any, error) { return public, nil },
		jwt.WithIssuer("opensandbox"), jwt.WithAudience(server.URL), jwt.WithSubject("fsb-1"))
	must(t, err)
	same(t, proof.Header, map[string]any{"alg": "EdDSA", "typ": "JWT", "kid": "pool:v1"})
	same(t, []any{claims.ExpiresAt.Sub(claims.IssuedAt.Time), len(claims.ID)}, []any{time.Hour, 22})
	same(t, []string{r.URL.Path, r.Header.Get("Authorization")}, []string{"/team/resolve", "Bearer older"})

	// The address is checked again at each dial, as the pod may have changed.
	pod := new(policy.Pod)
	cfg.Pod = func() *policy.Pod { return pod }
	v := resolving(t, cfg, server.URL)
	pod.SlotNets = []netip.Prefix{netip.MustParsePrefix("127.0.0.0/24")}
	_, err = resolve(t.Context(), v, "a", get("/"))
	wantExchangeFailure(t, err, "sandboxes' network")
}

// Compiling a vault dials nothing.
func TestWhichEndpointsAVaultMayName(t *testing.T) {
	_, key, err := ed25519.GenerateKey(nil)
	must(t, err)
	pod := &policy.Pod{SlotNets: []netip.Prefix{netip.MustParsePrefix("172.30.0.0/24")}, Addrs: []netip.Addr{netip.MustParseAddr("10.0.0.5")}}
	open := ExchangerConfig{SigningKey: key, Pod: func() *policy.Pod { return pod }, OwnPorts: []uint16{18080}}
	listed, keyless, broken := open, open, open
	listed.Allow = []string{"https://r.test/team", "unix:///run/resolvers/", "https://127.0.0.1:9000", "https://127.0.0.1:18080", "https://169.254.7.7"}
	keyless.SigningKey, broken.Unusable = nil, errors.New("a bad timeout")
	for _, c := range []struct {
		cfg     ExchangerConfig
		refusal string
		texts   []string
	}{
		{open, "", []string{"unix:///run/a.sock", "https://r.test", "https://R.test:8443/a/b/", "https://10.0.0.5:9000", "https://[2001:db8::1]"}},
		{open, "want", []string{"", "http://r.test", "unix://run/a", "unix:a", "unix:///", "https://", "https://r.test:0", "https://r.test/?a", "https://r.test/a/../b", "https://r.test/%252e"}},
		{open, "a resolver", []string{
			"https://169.254.7.7", "https://[fe80::1]", "https://[::ffff:169.254.7.7]", "https://[64:ff9b::a9fe:707]", "https://172.30.0.9",
			"https://10.0.0.5:18080", "https://127.0.0.1:9000", "https://0.0.0.0", "https://[::1]",
		}},
		{listed, "", []string{"https://r.test:443/team", "https://r.test/team/a", "unix:///run/resolvers/a.sock", "https://127.0.0.1:9000"}},
		{listed, "not listed", []string{"https://r.test", "https://r.test/teams", "https://r.test.evil.test/team", "https://r.test:8443/team", "unix:///run/resolvers2/a", "unix:///team"}},
		{listed, "a resolver", []string{"https://127.0.0.1:18080", "https://169.254.7.7"}},
		{keyless, "", []string{"unix:///run/a.sock"}},
		{keyless, "an https resolver needs", []string{"https://r.test"}},
		{broken, "exchange credentials are not available: a bad timeout", []string{"unix:///run/a.sock"}},
	} {
		for _, text := range c.texts {
			_, err := exchangeVault(newExchanger(t, c.cfg), text)
			if (err == nil) != (c.refusal == "") || err != nil && !strings.HasPrefix(err.Error(), "credentials[0].source.endpoint: "+c.refusal) {
				t.Errorf("%q: got %v, want %q", text, err, c.refusal)
			}
		}
	}
}
