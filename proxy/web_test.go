package proxy

import (
	"bufio"
	"context"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"fastlet-egress/internal/authority"
	"fastlet-egress/internal/credentials"
	"fastlet-egress/internal/events"
	"fastlet-egress/internal/policy"
	"fastlet-egress/proxy/intercept"
)

const secret = "s3cret-Zq9"

// web is a world with interception. api.test and other.test share 192.0.2.1.
type web struct {
	*world
	proxyRoots, originRoots *x509.CertPool
	originLeaves            *authority.Minter
}

func newAuthority(t testing.TB) (*authority.Minter, *x509.CertPool) {
	ca, err := authority.Generate(time.Now())
	must(t, err)
	exported := filepath.Join(t.TempDir(), "ca.pem")
	must(t, ca.Export(exported))
	text, err := os.ReadFile(exported)
	must(t, err)
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(text)
	minter, err := authority.NewMinter(ca, nil)
	must(t, err)
	return minter, roots
}

func newWeb(t testing.TB, cfg intercept.Config, adjust ...func(*Server)) *web {
	var w web
	cfg.Leaves, w.proxyRoots = newAuthority(t)
	w.originLeaves, w.originRoots = newAuthority(t)
	cfg.Roots = w.originRoots
	w.world = newWorld(t, append(adjust, func(s *Server) {
		s.interceptor, s.timeouts.flush = intercept.New(cfg), time.Second
	})...)
	w.publish("api.test", "192.0.2.1")
	w.publish("other.test", "192.0.2.1")
	w.setPolicy(`{"egress":[{"action":"allow","target":"*.test"}]}`)
	return &w
}

// edit changes boxA's rules, which are a copy.
func (w *web) edit(change func(*policy.Evaluator)) {
	w.with(func() {
		subject := w.subjects[boxA]
		subject.UID, subject.Addr = "box-a", boxA
		pod := policy.Pod{Proxy: true, Interception: policy.Interception{Enabled: true, HasCA: true, ExtraPorts: policy.PortsOf(8443)}}
		if subject.Rules.Pod != nil {
			pod = *subject.Rules.Pod
		}
		subject.Rules.Pod, subject.Rules.Overlay = &pod, &policy.Overlay{}
		change(&subject.Rules)
		w.subjects[boxA] = subject
	})
}

func (w *web) setPolicy(text string) {
	w.edit(func(rules *policy.Evaluator) { rules.Policy = policy.MustParse(text) })
}

const bearer = `{"type":"bearer","credential":"key"}`

// setVault binds hosts for both schemes.
func (w *web) setVault(value, auth string, hosts ...string) {
	doc, err := credentials.ParseDocument(fmt.Appendf(nil, `{"credentials":[{"name":"key","source":{"value":%q}}],
		"bindings":[{"name":"api","match":{"schemes":["http","https"],"hosts":["%s"]},"auth":%s}]}`, value, strings.Join(hosts, `","`), auth))
	must(w.t, err)
	vault, err := credentials.Compile(doc, 1, credentials.Options{})
	must(w.t, err)
	w.edit(func(rules *policy.Evaluator) { rules.Vault = vault })
}

// wire is one end of a connection on which a test writes HTTP/1 by hand.
type wire struct {
	net.Conn
	in *bufio.Reader
	t  testing.TB
}

func (w *web) wire(conn net.Conn) wire {
	must(w.t, conn.SetDeadline(time.Now().Add(generous)))
	return wire{conn, bufio.NewReader(conn), w.t}
}

// open connects to name at an address, with TLS unless the port is 80.
func (w *web) open(name, to string) wire {
	w.t.Helper()
	client := w.connect(boxA, to)
	if strings.HasSuffix(to, ":80") {
		return w.wire(client)
	}
	conn := tls.Client(client, &tls.Config{ServerName: name, RootCAs: w.proxyRoots})
	c := w.wire(conn)
	must(w.t, conn.Handshake())
	return c
}

func (w *web) originConfig(certifiedName policy.Name, protocols ...string) *tls.Config {
	leaf, err := w.originLeaves.Leaf("origin", certifiedName, time.Now())
	must(w.t, err)
	return &tls.Config{Certificates: []tls.Certificate{*leaf}, NextProtos: protocols}
}

func (w *web) acceptPlain() wire { return w.wire(w.accept()) }

func (w *web) acceptTLS(certifiedName policy.Name) wire {
	return w.wire(tls.Server(w.accept(), w.originConfig(certifiedName)))
}

func (c wire) send(text string) wire {
	c.t.Helper()
	_, err := io.WriteString(c, text)
	must(c.t, err)
	return c
}

func (c wire) expect(want string) wire {
	c.t.Helper()
	got := make([]byte, len(want))
	if n, err := io.ReadFull(c.in, got); err != nil || string(got) != want {
		c.t.Fatalf("read %.300q (%v), want %.300q", got[:n], err, want)
	}
	return c
}

// expectRefusal reads a reply of the proxy's own.
func (c wire) expectRefusal(status int, text string) wire {
	c.t.Helper()
	reply, err := http.ReadResponse(c.in, nil)
	must(c.t, err)
	defer reply.Body.Close()
	body, err := io.ReadAll(reply.Body)
	if err != nil || reply.StatusCode != status || !strings.Contains(string(body), text) {
		c.t.Fatalf("got %s %q (%v), want %d with %q", reply.Status, body, err, status, text)
	}
	return c
}

// expectEnd wants nothing more, and reports whether the end was an orderly one.
func (c wire) expectEnd() (orderly bool) {
	c.t.Helper()
	rest, err := io.ReadAll(c.in)
	if len(rest) > 0 || os.IsTimeout(err) {
		c.t.Fatalf("read %.100q (%v), want the end", rest, err)
	}
	return err == nil
}

// serve runs a real origin for api.test, with the protocols that it offers over TLS.
func (w *web) serve(handler http.HandlerFunc, protocols ...string) {
	var offered http.Protocols
	offered.SetHTTP1(true)
	offered.SetHTTP2(slices.Contains(protocols, "h2"))
	server := &http.Server{Handler: handler, Protocols: &offered, TLSConfig: w.originConfig("api.test"), ErrorLog: log.New(io.Discard, "", 0)}
	go func() { _ = server.ServeTLS(w.origin, "", "") }() // ends with Close
	w.t.Cleanup(func() { server.Close() })
}

// http2Client speaks only HTTP/2, to api.test through the proxy.
func (w *web) http2Client() *http.Transport {
	var only http.Protocols
	only.SetHTTP2(true)
	client := &http.Transport{
		Protocols: &only, DisableCompression: true, TLSClientConfig: &tls.Config{ServerName: "api.test", RootCAs: w.proxyRoots},
		DialContext: func(context.Context, string, string) (net.Conn, error) { return w.tryConnect(boxA, "192.0.2.1:443") },
	}
	w.t.Cleanup(client.CloseIdleConnections)
	return client
}

// wantRequests takes "STATUS METHOD PATH RULE [BINDINGS]", and checks that no event has the secret.
func (w *web) wantRequests(want ...string) {
	w.t.Helper()
	var got []string
	eventually(w.t, "the requests are recorded", func() bool {
		got = nil
		w.with(func() {
			for _, e := range w.events {
				if strings.Contains(fmt.Sprint(e), secret) {
					w.t.Errorf("an event has the secret: %+v", e)
				}
				if e.Kind == events.Request {
					got = append(got, fmt.Sprint(e.Status, " ", e.Method, " ", e.Path, " ", e.Rule, " ", e.Bindings))
				}
			}
		})
		return len(got) >= len(want)
	})
	if !slices.Equal(got, want) {
		w.t.Errorf("requests:\n got %q\nwant %q", got, want)
	}
}
