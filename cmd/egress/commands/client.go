package commands

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"net/http"
	"net/url"
	"os"
	"strings"
	"time"

	"fastlet-egress/subjects/api"
	"fastlet-egress/subjects/api/inspect"
)

const (
	envAddr     = "OPENSANDBOX_EGRESS_HTTP_ADDR"
	envToken    = "OPENSANDBOX_EGRESS_TOKEN"
	defaultAddr = "127.0.0.1:18080"

	requestTimeout = 30 * time.Second
	maxReplySize   = 64 << 20
	maxErrorSize   = 1024
)

// errUnavailable means that the daemon is not running, is starting or is stopping.
var errUnavailable = errors.New("egress does not answer")

// daemon is a client for the API of one running daemon, on this machine or in a pod.
type daemon struct {
	pod       string // empty for the daemon on this machine
	host      string
	transport http.RoundTripper
	timeout   time.Duration // of one request
}

// request is a call of any of the daemon's routes.
type request struct {
	method string
	path   string // absolute, and escaped already
	query  url.Values
	header http.Header
	body   []byte
}

// refusal is a reply whose status is not one of success.
type refusal struct {
	status int
	error
}

func (r refusal) Unwrap() error { return r.error }

// hasStatus reports whether err is a daemon's refusal with the given status.
func hasStatus(err error, status int) bool {
	var refused refusal
	return errors.As(err, &refused) && refused.status == status
}

// escapeSegment makes text one segment of a path.
func escapeSegment(text string) string {
	return strings.ReplaceAll(url.PathEscape(text), ".", "%2E") // or a sandbox named ".." would change the path
}

func subjectPath(who string) string { return "subjects/" + escapeSegment(who) }

// call asks one of the routes under inspect.Prefix.
func call[T any](ctx context.Context, d *daemon, method, path string, query url.Values) (T, error) {
	body, _, err := send[T](ctx, d, request{method: method, path: inspect.Prefix + path, query: query})
	return body, err
}

// send makes a request, and decodes the JSON of the reply. The error names the pod, if there is one.
func send[T any](ctx context.Context, d *daemon, r request) (body T, header http.Header, err error) {
	defer func() {
		if err != nil && d.pod != "" {
			err = podError{d.pod, err}
		}
	}()
	ctx, cancel := context.WithTimeoutCause(ctx, d.timeout, fmt.Errorf("no reply within %s", d.timeout))
	defer cancel()
	target := "http://" + d.host + r.path
	if len(r.query) > 0 {
		target += "?" + r.query.Encode()
	}
	outgoing, err := http.NewRequestWithContext(ctx, r.method, target, bytes.NewReader(r.body))
	if err != nil {
		return body, nil, err
	}
	maps.Copy(outgoing.Header, r.header)
	reply, err := d.transport.RoundTrip(outgoing)
	if err != nil {
		return body, nil, d.unreachable(r, err)
	}
	defer reply.Body.Close()
	if reply.StatusCode/100 != 2 {
		return body, reply.Header, d.replyError(reply)
	}
	if reply.StatusCode == http.StatusNoContent {
		return body, reply.Header, nil
	}
	if err := json.NewDecoder(io.LimitReader(reply.Body, maxReplySize)).Decode(&body); err != nil {
		return body, nil, fmt.Errorf("reading the reply%s: %w", d.at(), err)
	}
	return body, reply.Header, nil
}

// at gives the address for an error message. The errors of a pod have its name instead.
func (d *daemon) at() string {
	if d.pod != "" {
		return ""
	}
	return " at " + d.host
}

func (d *daemon) unreachable(r request, cause error) error {
	switch {
	case errors.Is(cause, errOlderPod):
		return cause
	case d.pod == "":
		return fmt.Errorf("%w%s: %w; run this in its container, or set --pool or --http-addr", errUnavailable, d.at(), cause)
	case r.method != http.MethodGet:
		return fmt.Errorf("%w: %w; check whether the change was made", errUnavailable, cause)
	}
	return fmt.Errorf("%w: %w", errUnavailable, cause)
}

func (d *daemon) replyError(reply *http.Response) error {
	text, _ := io.ReadAll(io.LimitReader(reply.Body, maxErrorSize)) // the status alone will do
	message := Printable(cmp.Or(strings.TrimSpace(string(text)), reply.Status))
	switch {
	case reply.StatusCode == http.StatusUnauthorized && d.pod != "":
		return fmt.Errorf("egress wants its token, and the container's %s does not have it", envToken)
	case reply.StatusCode == http.StatusUnauthorized:
		return fmt.Errorf("egress%s wants its token: set %s or --token", d.at(), envToken)
	case reply.StatusCode == http.StatusServiceUnavailable:
		return refusal{reply.StatusCode, fmt.Errorf("%w%s: %s", errUnavailable, d.at(), message)}
	case message == "404 page not found":
		return fmt.Errorf("%w%s; is it this version of egress?", errNoRoute, d.at())
	}
	return refusal{reply.StatusCode, errors.New(message)}
}

// errNoRoute means that the daemon is older than the command, has the other profile, or is no egress at all.
var errNoRoute = errors.New("there is no such route")

// localDaemon returns the daemon on this machine. Where addr or token is empty, the environment's counts.
func localDaemon(addr, token string) (*daemon, error) {
	addr = cmp.Or(addr, strings.TrimSpace(os.Getenv(envAddr)), defaultAddr)
	host, port, err := net.SplitHostPort(strings.TrimSuffix(strings.TrimPrefix(addr, "http://"), "/"))
	if err != nil {
		return nil, fmt.Errorf("--http-addr or %s: %q: want HOST:PORT", envAddr, addr)
	}
	if host == "" || net.ParseIP(host).IsUnspecified() {
		host = "127.0.0.1" // the setting is an address to listen on
	}
	// A transport of its own ignores HTTP_PROXY and follows no redirect, so nobody else sees the token.
	transport := tokenTransport{&http.Transport{}, cmp.Or(token, strings.TrimSpace(os.Getenv(envToken)))}
	return &daemon{host: net.JoinHostPort(host, port), transport: transport, timeout: requestTimeout}, nil
}

// tokenTransport adds a sidecar's token to each request.
type tokenTransport struct {
	next  http.RoundTripper
	token string
}

func (t tokenTransport) RoundTrip(r *http.Request) (*http.Response, error) {
	if t.token != "" {
		r = r.Clone(r.Context())
		r.Header.Set(api.TokenHeader, t.token)
	}
	return t.next.RoundTrip(r)
}
