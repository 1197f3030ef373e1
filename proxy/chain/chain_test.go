package chain

import (
	"bufio"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"fastlet-egress/internal/credentials"
	"fastlet-egress/internal/policy"
)

const password = "Basic s3cret"

func TestParseEndpoint(t *testing.T) {
	for text, want := range map[string]string{
		"http://Proxy.test": "proxy.test:80", "https://proxy.test/": "proxy.test:443", "HTTP://192.0.2.1:3128": "192.0.2.1:3128", "http://[2001:db8::1]": "[2001:db8::1]:80",
		"proxy.test:3128": "", "socks5://proxy.test": "", "http://proxy": "", "http://": "", "http://proxy.test:0": "", "http://proxy.test:65536": "", "http://0.0.0.0": "",
		"http://u:s3cret@proxy.test": "", "http://proxy.test/s3cret": "", "http://proxy.test?": "", "http://proxy.test#s3cret": "", "http://s3cret%.test": "",
	} {
		got, err := ParseEndpoint(text)
		if want == "" && (err == nil || strings.Contains(err.Error(), "s3cret")) || want != "" && got.String() != want {
			t.Errorf("%s: got %v, %v; want %q", text, got, err, want)
		}
	}
}

func open(ctx context.Context, t *testing.T, cfg Config, target string) (net.Conn, error) {
	client := NewClient(cfg)
	conn, err := net.Dial("tcp", client.Addrs()[0].String())
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { conn.Close() })
	return client.Tunnel(ctx, conn, target)
}

// fakeProxy answers each CONNECT with a fixed text. Then it echoes, unless the text is an error.
func fakeProxy(t *testing.T, secure bool, reply string) (Config, <-chan *http.Request) {
	requests := make(chan *http.Request, 1)
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		requests <- r
		conn, _, err := http.NewResponseController(w).Hijack()
		if err != nil {
			t.Error(err)
			return
		}
		defer conn.Close()
		_, _ = io.WriteString(conn, reply) // the client's result shows a failure
		if reply == "" || strings.Contains(reply, " 200") {
			_, _ = io.Copy(conn, conn)
		}
	}))
	t.Cleanup(server.Close)
	cfg := Config{Authorization: credentials.NewSecret(password), Roots: x509.NewCertPool()}
	if secure {
		server.StartTLS()
		cfg.Roots.AddCert(server.Certificate())
	} else {
		server.Start()
	}
	var err error
	if cfg.Endpoint, err = ParseEndpoint(server.URL); err != nil {
		t.Fatal(err)
	}
	cfg.Addrs = func() []netip.Addr { return []netip.Addr{cfg.Endpoint.Addr} }
	return cfg, requests
}

func TestATunnelStartsRightAfterTheReply(t *testing.T) {
	for _, secure := range []bool{false, true} {
		for _, reply := range []string{
			"HTTP/1.1 200 OK\r\n\r\n", "HTTP/1.0 200 Connection established\nVia: x\n\n",
			"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\n", "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n",
		} {
			cfg, requests := fakeProxy(t, secure, reply+"banner ")
			ctx, cancel := context.WithCancel(t.Context())
			tunnel, err := open(ctx, t, cfg, "a.test:443")
			cancel()
			if err != nil {
				t.Fatalf("%q: %v", reply, err)
			}
			if r := <-requests; r.Method != http.MethodConnect || r.RequestURI != "a.test:443" || r.Header.Get("Proxy-Authorization") != password {
				t.Errorf("the proxy got %s %s %v", r.Method, r.RequestURI, r.Header)
			}
			_, _ = io.WriteString(tunnel, "echo\n")
			if got, err := bufio.NewReader(tunnel).ReadString('\n'); got != "banner echo\n" {
				t.Errorf("%q: read %q, %v", reply, got, err)
			}
			tunnel.Close()
		}
	}
}

func TestFailuresNameTheCauseAndQuoteNothing(t *testing.T) {
	for reply, want := range map[string]string{
		"HTTP/1.1 407 " + password + "\r\n\r\n": "407 Proxy Authentication Required",
		"HTTP/1.1 101 Switching\r\n\r\n":        "101",
		password + "\r\n\r\n":                   "complete HTTP reply",
		"HTTP/1.1 403 No\r\n":                   "complete HTTP reply",
		"HTTP/1.1 200 OK\r\nA: " + strings.Repeat("a", maxReplyBytes) + "\r\n\r\n": "complete HTTP reply",
		"": "deadline",
	} {
		cfg, _ := fakeProxy(t, false, reply)
		patience := time.Minute
		if reply == "" {
			patience = 100 * time.Millisecond
		}
		ctx, cancel := context.WithTimeout(t.Context(), patience)
		_, err := open(ctx, t, cfg, "a.test:443")
		cancel()
		timedOut := reply == "" && errors.Is(err, context.DeadlineExceeded)
		if err == nil || !timedOut && !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "s3cret") {
			t.Errorf("%.40q: got %v, want %q", reply, err, want)
		}
	}
}

func TestThePasswordGoesOnlyToAVerifiedProxy(t *testing.T) {
	cfg, requests := fakeProxy(t, true, "HTTP/1.1 200 OK\r\n\r\n")
	untrusted, misnamed := cfg, cfg
	untrusted.Roots = x509.NewCertPool()
	misnamed.Endpoint = Endpoint{TLS: true, Name: "proxy.test", Port: cfg.Endpoint.Port}
	for _, bad := range []Config{untrusted, misnamed} {
		if _, err := open(t.Context(), t, bad, "a.test:443"); !errors.As(err, new(*tls.CertificateVerificationError)) {
			t.Errorf("got %v, want a failed verification", err)
		}
	}
	if _, err := open(t.Context(), t, cfg, "a.test:443\r\nX: y"); err == nil || len(requests) > 0 {
		t.Errorf("got %v, and the proxy has %d requests", err, len(requests))
	}
}

// fakeResolver fails while it has no answer.
type fakeResolver struct {
	mu     sync.Mutex
	answer []netip.Addr
}

func addrs(texts ...string) []netip.Addr {
	list := []netip.Addr{}
	for _, text := range texts {
		list = append(list, netip.MustParseAddr(text))
	}
	return list
}

func (r *fakeResolver) set(answer []netip.Addr) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.answer = answer
}

func (r *fakeResolver) lookUp(context.Context, policy.Name) ([]netip.Addr, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.answer == nil {
		return nil, errors.New("the resolver is down")
	}
	return r.answer, nil
}

func TestAddressesAreClosedBeforeTheyAreDialled(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const a, b, c = "192.0.2.1", "192.0.2.2", "192.0.2.3"
		var first, second, kernel fakeResolver // the kernel is down while it has no answer
		endpoint := Endpoint{Name: "proxy.test"}
		if _, err := Resolve(t.Context(), endpoint, first.lookUp, second.lookUp); err == nil {
			t.Fatal("no address is no error")
		}
		first.set(addrs(b))
		second.set(addrs(a, b))
		found, err := Resolve(t.Context(), endpoint, first.lookUp, second.lookUp)
		if err != nil {
			t.Fatal(err)
		}
		go found.Run(t.Context(), func() error {
			_, err := kernel.lookUp(t.Context(), "")
			return err
		}, func(error) {})
		after := func(wait time.Duration, current, closed []netip.Addr) {
			t.Helper()
			time.Sleep(wait)
			synctest.Wait()
			if !slices.Equal(found.Current(), current) || !slices.Equal(found.Closed(), closed) {
				t.Fatalf("dials %v and closes %v, want %v and %v", found.Current(), found.Closed(), current, closed)
			}
		}
		after(0, addrs(b, a), addrs(a, b))

		first.set(addrs(c))
		after(refreshPeriod, addrs(b, a), addrs(a, b, c))
		kernel.set(addrs())
		second.set(nil)
		after(2*closedFor, addrs(c, a, b), addrs(a, b, c))
		second.set(addrs())
		after(refreshPeriod, addrs(c), addrs(a, b, c))
		after(closedFor+refreshPeriod, addrs(c), addrs(c))
		first.set(addrs())
		after(2*closedFor, addrs(c), addrs(c))
	})
}

func FuzzReadStatus(f *testing.F) {
	f.Add("HTTP/1.1 200 OK\r\nA: b\r\n\r\nrest")
	f.Add("HTTP/1.0 407 No\n\n")
	f.Fuzz(func(t *testing.T, text string) {
		from := strings.NewReader(text)
		_, err := readStatus(from)
		head := text[:len(text)-from.Len()]
		if err != nil && !errors.Is(err, errNoReply) || err == nil && strings.Contains(strings.TrimRight(head, "\r\n"), "\r\n\r\n") {
			t.Errorf("read %q with the error %v", head, err)
		}
	})
}
