package credentials

import (
	"encoding/json"
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/goleak"
	"go.uber.org/zap"

	"fastlet-egress/internal/policy"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const (
	secret = "s3cret"

	// The credentials of most tests: tok is plain, odd needs encoding, lines cannot go into a header.
	testCredentials = `[{"name":"tok","source":{"value":"s3cret"}},{"name":"odd","source":{"type":"inline","value":"a b\"/é"}},
		{"name":"lines","source":{"value":"s3cret\n"}},{"name":"signer","source":{"type":"exchange","endpoint":"unix:///run/resolver.sock"}}]`

	onAPI  = `"hosts":["api.test"]`
	bearer = `"type":"bearer","credential":"tok"`
)

func bindingOf(name, match, auth string) string {
	return fmt.Sprintf(`{"name":%q,"match":{%s},"auth":{%s}}`, name, match, auth)
}

func documentOf(bindings ...string) string {
	return `{"credentials":` + testCredentials + `,"bindings":[` + strings.Join(bindings, ",") + `]}`
}

func substituting(credential, placeholder, in string) string {
	return fmt.Sprintf(`"type":"passthrough","substitutions":[{"credential":%q,"placeholder":%q,"in":[%s]}]`, credential, placeholder, in)
}

func newExchanger(t testing.TB, cfg ExchangerConfig) *Exchanger {
	t.Helper()
	if cfg.Pod == nil {
		cfg.Pod = func() *policy.Pod { return new(policy.Pod) }
	}
	x, err := NewExchanger(cfg, prometheus.NewRegistry(), zap.NewNop())
	must(t, err)
	return x
}

func tryCompile(text string, options Options) (*Vault, error) {
	doc, err := ParseDocument([]byte(text))
	if err != nil {
		return nil, err
	}
	return Compile(doc, 1, options)
}

func vaultOf(t testing.TB, bindings ...string) *Vault {
	t.Helper()
	v, err := tryCompile(documentOf(bindings...), Options{Exchanger: newExchanger(t, ExchangerConfig{})})
	must(t, err)
	return v
}

func get(target string) Request {
	return Request{TLS: true, Host: "api.test", Port: 443, Method: "GET", Target: target, Header: http.Header{}}
}

// rewrite takes a request through Match and RewriteHead.
func rewrite(v *Vault, r *Request) (*Injection, error) {
	in, err := v.Match(*r)
	if in == nil {
		return nil, err
	}
	return in, in.RewriteHead(r)
}

func asJSON(t testing.TB, value any) string {
	t.Helper()
	text, err := json.Marshal(value)
	must(t, err)
	return string(text)
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func same[T any](t testing.TB, got, want T) {
	t.Helper()
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("(-want +got)\n%s", diff)
	}
}

func wantError(t testing.TB, err error, start string) {
	t.Helper()
	if err == nil || !strings.HasPrefix(err.Error(), start) || strings.Contains(err.Error(), secret) {
		t.Errorf("got %v, want an error that starts with %q and holds no secret", err, start)
	}
}
