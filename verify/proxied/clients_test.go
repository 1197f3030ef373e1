package proxied

import (
	"bytes"
	"crypto/rand"
	"io"
	"net"
	"net/http/cgi"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"fastlet-egress/verify/lab"
)

func TestEveryLayoutIsProxied(t *testing.T) {
	t.Parallel()
	lab.EachLayout(t, func(t *testing.T, l *lab.Lab) {
		p := stage(t, l)
		p.Egress.Start()
		box := p.Sandbox("a").Activate(onlyGood)
		box.Get("https://good.test/").OK("HTTP/2.0")
		box.Rejected("evil.test", lab.Web, 443)
	})
}

func TestCurlAndOpenSSL(t *testing.T) {
	t.Parallel()
	p := startPod(t)
	box := p.Sandbox("a").Activate(onlyGood)
	open := p.Sandbox("open").Activate(lab.DefaultAllow(lab.Deny("other.test")))

	for _, c := range []struct{ option, scheme, port, proto string }{
		{"--http1.0", "http", "80", "HTTP/1.0"},
		{"--http1.1", "http", "8080", "HTTP/1.1"},
		{"--http1.1", "https", "443", "HTTP/1.1"},
		{"--http2", "https", "443", "HTTP/2.0"},
		{"--http2", "https", "8443", "HTTP/2.0"},
	} {
		if got := box.MustRun("curl", "-sS", c.option, c.scheme+"://good.test:"+c.port); !strings.Contains(got, "over "+c.proto) {
			t.Errorf("%v: %q", c, got)
		}
		neighbour := []string{"-sS", c.option, "--resolve", "evil.test:" + c.port + ":" + lab.Web, c.scheme + "://evil.test:" + c.port}
		open.MustRun("curl", neighbour...)
		if got := box.Run("curl", neighbour...); got.Status == 0 || !strings.Contains(got.Stderr, "reset by peer") {
			t.Errorf("%v, a neighbour on the leased address: %v", c, got)
		}
	}

	for _, version := range []string{"-tls1_2", "-tls1_3"} {
		connect := []string{"s_client", "-brief", "-verify_return_error", version, "-connect", lab.Web + ":443"}
		box.MustRun("openssl", append(connect, "-servername", "GOOD.test")...)
		for _, naming := range [][]string{{"-servername", "evil.test"}, {"-noservername"}} {
			open.MustRun("openssl", slices.Concat(connect, naming)...)
			if got := box.Run("openssl", slices.Concat(connect, naming)...); got.Status == 0 || !strings.Contains(got.Stderr, "errno=104") {
				t.Errorf("openssl %s %v: %v", version, naming, got)
			}
		}
	}
	p.Egress.WaitLog("egress denied", `"kind":"connection"`, `"target.host":"evil.test"`, `"rule":"default"`)
}

func TestGitOverHTTPS(t *testing.T) {
	t.Parallel()
	p := startPod(t)
	box := p.Sandbox("a").Activate(`{"allow_out":["good.test"]}`)
	// Loading the system's CAs would keep git silent for long on a busy machine.
	box.MustRun("git", "config", "--global", "http.sslCAPath", t.TempDir())
	// Over HTTP/2, a push to this CGI fails now and then, with no proxy too.
	box.MustRun("git", "config", "--global", "http.version", "HTTP/1.1")
	served, first, second := filepath.Join(p.Dir, "repo.git"), filepath.Join(p.Dir, "first"), filepath.Join(p.Dir, "second")
	p.World.MustRun("git", "init", "--bare", "--initial-branch=main", served)
	git, err := exec.LookPath("git")
	must(t, err)
	p.World.Mux.Handle("/repo.git/", &cgi.Handler{
		Path: git, Args: []string{"http-backend"}, Env: []string{"GIT_PROJECT_ROOT=" + p.Dir, "GIT_HTTP_EXPORT_ALL=1", "REMOTE_USER=lab"},
	})

	content := make([]byte, 512<<10) // under git's post buffer, as CGI takes no chunked body
	_, _ = rand.Read(content)
	box.MustRun("git", "clone", "https://good.test/repo.git", first)
	must(t, os.WriteFile(filepath.Join(first, "blob"), content, 0o644))
	box.MustRun("git", "-C", first, "add", "blob")
	box.MustRun("git", "-C", first, "-c", "user.name=lab", "-c", "user.email=lab@good.test", "commit", "-m", "blob")
	box.MustRun("git", "-C", first, "push", "origin", "HEAD:main")
	box.MustRun("git", "clone", "https://good.test/repo.git", second)
	if got, err := os.ReadFile(filepath.Join(second, "blob")); err != nil || !bytes.Equal(got, content) {
		t.Fatalf("the clone differs from what was pushed: %v", err)
	}

	got := box.Run("git", "-c", "http.curloptResolve=evil.test:443:"+lab.Web, "ls-remote", "https://evil.test/repo.git")
	if got.Status == 0 || slices.ContainsFunc(p.World.Requests(), func(r lab.Request) bool { return r.Host == "evil.test" }) {
		t.Errorf("git reached a neighbour on the leased address: %v", got)
	}
}

func TestServerSpeaksFirst(t *testing.T) {
	t.Parallel()
	p := startPod(t)
	box := p.Sandbox("a").Activate(lab.DefaultDeny(lab.Allow("good.test"), lab.Allow(lab.Other)))
	p.dial(box, lab.Other, lab.BannerPort).receives(lab.Banner)
	p.dial(box, lab.Web, lab.BannerPort).isReset("")

	box.Resolves("good.test", lab.Web)
	const reply = "SSH-2.0-client\r\n"
	p.dial(box, lab.Web, lab.BannerPort).receives(lab.Banner).send(reply).receives(reply)
	p.dial(box, lab.Web, lab.BannerPort).receives(lab.Banner).send(request("good.test")).receives(request("good.test"))
	p.dial(box, lab.Web, lab.BannerPort).receives(lab.Banner).isReset(request("evil.test"))
}

func TestBulkDataAndHalfClose(t *testing.T) {
	t.Parallel()
	p := startPod(t)
	p.World.Serve(7000, lab.Echo)
	p.World.Serve(7001, func(conn net.Conn) {
		_, _ = conn.Read(make([]byte, 1))
		_ = conn.(*net.TCPConn).SetLinger(0)
	})
	box := p.Sandbox("a").Activate(onlyGood)

	sent := make([]byte, 8<<20)
	_, _ = rand.Read(sent)
	copy(sent, request("good.test"))
	conn := p.dial(box, lab.Web, 7000)
	go func() {
		_, _ = conn.Write(sent) // a failure shows in what comes back
		_ = conn.CloseWrite()
	}()
	if got, err := io.ReadAll(conn); err != nil || !bytes.Equal(got, sent) {
		t.Fatalf("%d of %d bytes came back: %v", len(got), len(sent), err)
	}

	p.dial(box, lab.Web, 7001).isReset(request("good.test"))
	p.awaitRelays(0)
	if got := p.Metric("egress_proxy_connections_total", `verdict="allowed"`); got != 2 {
		t.Errorf("%v connections were allowed, want both", got)
	}
}
