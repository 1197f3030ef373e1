//go:build memory

package memory

import (
	"context"
	"crypto/tls"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"
	"time"

	"fastlet-egress/verify/lab"
)

const (
	boundName = "api.test"
	secret    = "memory-test-secret"
)

// vaultPolicy allows the origin's address too, so that a connection needs no lookup.
var vaultPolicy = lab.DefaultDeny(lab.Allow("*.test"), lab.Allow(lab.Web))

type object = map[string]any

// substitutingVault sends the secret to boundName and the names below it. It also
// puts the secret in bodies, which the daemon has to hold for that.
var substitutingVault = asJSON(object{
	"credentials": []object{{"name": "token", "source": object{"value": secret}}},
	"bindings": []object{{"name": "api", "match": object{"hosts": []string{boundName, "*." + boundName}}, "auth": object{
		"type": "bearer", "credential": "token",
		"substitutions": []object{{"credential": "token", "placeholder": "TOKEN", "in": []string{"body"}}},
	}}},
})

func asJSON(value any) string {
	text, _ := json.Marshal(value) // maps, lists and strings always encode
	return string(text)
}

// largeVault has many bindings, each with a long secret that is substituted, and so redacted in every encoding.
func largeVault(variant, bindings, secretSize int) string {
	var credentials, bound []object
	for n := range bindings {
		name := fmt.Sprintf("c%d-%d", variant, n)
		value := name + strings.Repeat("/", secretSize)
		credentials = append(credentials, object{"name": name, "source": object{"value": value}})
		bound = append(bound, object{"name": name, "match": object{"hosts": []string{name + ".test"}}, "auth": object{
			"type": "passthrough", "substitutions": []object{{"credential": name, "placeholder": "P" + name, "in": []string{"query", "body"}}},
		}})
	}
	return asJSON(object{"credentials": credentials, "bindings": bound})
}

func TestAPodFullOfLargeVaults(t *testing.T) {
	skipIfShort(t)
	t.Parallel()
	const subjects = 200
	p := startPod(t)
	stored := 0
	for ; stored < subjects; stored++ {
		box := p.deviceless(stored)
		if !p.tryActivate(box, everyName) || !p.accepted(box.PutVault(largeVault(stored, 100, 1000))) {
			break
		}
	}
	if stored == 0 {
		t.Fatal("not even one such vault fits")
	}
	t.Logf("%d of %d vaults fit", stored, subjects)
	inParallel(32, func(n int) bool { return p.API.Get(p.deviceless(n%stored).VaultPath()).Status == http.StatusOK })
	p.checkSurvives()
	for n := range stored {
		p.API.Get(p.deviceless(n).VaultPath()).OK()
	}
}

// decrypted opens a TLS connection that the daemon ends, and sends the chunks.
func (p *pod) decrypted(ctx context.Context, box *lab.Sandbox, name string, chunks ...[]byte) (net.Conn, error) {
	socket, err := box.DialWith(ctx, smallBuffers, "tcp", lab.HostPort(lab.Web, 443))
	if err != nil {
		return nil, err
	}
	_ = socket.SetDeadline(time.Now().Add(lab.Patience)) // fails only once closed
	conn := tls.Client(socket, &tls.Config{ServerName: name, RootCAs: p.seed.Pool, CurvePreferences: []tls.CurveID{tls.X25519}})
	if err = conn.HandshakeContext(ctx); err == nil {
		err = sendUntilStalled(conn, chunks...)
	}
	if err != nil {
		socket.Close()
		return nil, err
	}
	return socket, nil // closing the TLS connection would wait for room to say so
}

func head(method, path, fields string) []byte {
	return fmt.Appendf(nil, "%s %s HTTP/1.1\r\nHost: %s\r\n%s", method, path, boundName, fields)
}

// stalledRequests are ways to keep a decrypted connection busy, as what the client sends.
var stalledRequests = map[string][][]byte{
	"idle":              {head("GET", "/", "\r\n")},
	"unread_downloads":  {head("GET", "/bytes/1000000000", "\r\n")},
	"unfinished_heads":  {head("GET", "/", "Cookie: "+strings.Repeat("x", 60<<10))},
	"unfinished_bodies": {head("POST", "/", "Content-Length: 1048576\r\n\r\n"), almostAMebibyte},
}

func (p *pod) sandboxesWithVaults(count int) []*lab.Sandbox {
	p.t.Helper()
	boxes := p.sandboxes(count, vaultPolicy)
	for _, box := range boxes {
		box.PutVault(substitutingVault).Want(http.StatusCreated)
	}
	return boxes
}

// checkInjects shows that a sandbox which comes late still gets its secret sent.
func (p *pod) checkInjects(uid string) {
	p.t.Helper()
	box := p.activate(p.Sandbox(uid), everyName)
	host := uid + "." + boundName
	box.PutVault(lab.BearerVault(secret, host)).Want(http.StatusCreated)
	box.Get("https://" + host).OK()
	if got := p.World.LastHeader(host).Get("Authorization"); got != "Bearer "+secret {
		p.t.Errorf("the origin got the credential %q", got)
	}
}

func TestStalledDecryptedConnections(t *testing.T) {
	skipIfShort(t)
	t.Parallel()
	for name, chunks := range stalledRequests {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			p := startPod(t)
			boxes := p.sandboxesWithVaults(8)
			p.hold(600, func(n int) (net.Conn, error) {
				return p.decrypted(t.Context(), boxes[n%len(boxes)], boundName, chunks...)
			})
			p.awaitSteadyUsage()
			p.checkInjects("late")
			p.checkSurvives()
		})
	}
}

// Each stream is a download that the client does not read, and an upload that it does not finish.
func TestStalledHTTP2Streams(t *testing.T) {
	skipIfShort(t)
	t.Parallel()
	const connections, streams = 32, 100
	p := startPod(t)
	boxes := p.sandboxesWithVaults(8)
	ctx, cancel := context.WithTimeout(t.Context(), 5*time.Second)
	defer cancel()
	answered := inParallel(connections, func(n int) bool {
		transport := &http.Transport{
			DialContext: boxes[n%len(boxes)].DialContext, MaxConnsPerHost: 1, ForceAttemptHTTP2: true,
			TLSClientConfig: &tls.Config{ServerName: boundName, RootCAs: p.seed.Pool},
			HTTP2:           &http.HTTP2Config{MaxReceiveBufferPerStream: 16 << 10, StrictMaxConcurrentRequests: true},
		}
		defer transport.CloseIdleConnections()
		return inParallel(streams, func(stream int) bool { return stallStream(ctx, transport, stream%2 == 0) }) > 0
	})
	if answered == 0 {
		t.Error("no stream was answered")
	}
	p.checkInjects("late")
	p.checkSurvives()
}

// stallStream returns when ctx ends, and reports whether a download began.
func stallStream(ctx context.Context, transport *http.Transport, upload bool) bool {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "https://"+lab.Web+"/bytes/1000000000", nil)
	if err != nil {
		return false
	}
	request.Host = boundName
	if upload {
		body, writer := io.Pipe()
		defer context.AfterFunc(ctx, func() { writer.Close() })()
		defer writer.Close()
		go func() { _, _ = writer.Write(almostAMebibyte) }() // returns once the pipe is closed
		request.Method, request.Body, request.ContentLength = http.MethodPost, body, 1<<20
	}
	response, err := transport.RoundTrip(request)
	if err != nil {
		return false
	}
	defer response.Body.Close()
	<-ctx.Done()
	return response.StatusCode == http.StatusOK
}

// A wildcard binding lets a sandbox ask for a certificate under any number of names.
func TestCertificatesForManyNames(t *testing.T) {
	skipIfShort(t)
	t.Parallel()
	const names = 100
	p := startPod(t)
	boxes := p.sandboxesWithVaults(16)
	served := inParallel(len(boxes), func(box int) (served bool) {
		ctx, cancel := context.WithTimeout(t.Context(), lab.Patience)
		defer cancel()
		for n := range names {
			name := fmt.Sprintf("n%d-%d.%s.%s", box, n, strings.Repeat("x", 63), boundName)
			if conn, err := p.decrypted(ctx, boxes[box], name); err == nil {
				served = conn.Close() == nil
			}
		}
		return served
	})
	if served == 0 {
		t.Error("no handshake succeeded")
	}
	p.checkInjects("late")
	p.checkSurvives()
}
