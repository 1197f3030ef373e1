package commands

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"os"
	"strings"
	"time"

	"github.com/spf13/cobra"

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

// daemon is a client for the API of the running daemon.
type daemon struct {
	addr, token string // from the flags; empty means the environment's
	client      *http.Client
}

func withDaemon(cmd *cobra.Command) *daemon {
	// A transport of its own ignores HTTP_PROXY, which must not see the token.
	d := &daemon{client: &http.Client{
		Timeout: requestTimeout, Transport: &http.Transport{},
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}}
	cmd.Flags().StringVar(&d.addr, "http-addr", "", "where egress listens (default $"+envAddr+", or "+defaultAddr+")")
	cmd.Flags().StringVar(&d.token, "token", "", "a sidecar's token (default $"+envToken+")")
	return d
}

// host turns an address to listen on into one to connect to.
func (d *daemon) host() (string, error) {
	addr := cmp.Or(d.addr, strings.TrimSpace(os.Getenv(envAddr)), defaultAddr)
	host, port, err := net.SplitHostPort(strings.TrimSuffix(strings.TrimPrefix(addr, "http://"), "/"))
	if err != nil {
		return "", fmt.Errorf("--http-addr or %s: %q: want HOST:PORT", envAddr, addr)
	}
	if host == "" || net.ParseIP(host).IsUnspecified() {
		host = "127.0.0.1"
	}
	return net.JoinHostPort(host, port), nil
}

func subjectPath(who string) string {
	return "subjects/" + strings.ReplaceAll(url.PathEscape(who), ".", "%2E") // or a sandbox named ".." would change the path
}

func call[T any](ctx context.Context, d *daemon, method, path string, query url.Values) (body T, err error) {
	host, err := d.host()
	if err != nil {
		return body, err
	}
	request, err := http.NewRequestWithContext(ctx, method, "http://"+host+inspect.Prefix+path+"?"+query.Encode(), nil)
	if err != nil {
		return body, err
	}
	if token := cmp.Or(d.token, strings.TrimSpace(os.Getenv(envToken))); token != "" {
		request.Header.Set(api.TokenHeader, token)
	}
	reply, err := d.client.Do(request)
	if err != nil {
		return body, fmt.Errorf("%w at %s: %w; run this in its container, or set --http-addr", errUnavailable, host, errors.Unwrap(err))
	}
	defer reply.Body.Close()
	if reply.StatusCode != http.StatusOK {
		return body, replyError(host, reply)
	}
	if err := json.NewDecoder(io.LimitReader(reply.Body, maxReplySize)).Decode(&body); err != nil {
		return body, fmt.Errorf("reading the reply from %s: %w", host, err)
	}
	return body, nil
}

func replyError(host string, reply *http.Response) error {
	text, _ := io.ReadAll(io.LimitReader(reply.Body, maxErrorSize)) // the status alone will do
	message := Printable(cmp.Or(strings.TrimSpace(string(text)), reply.Status))
	switch {
	case reply.StatusCode == http.StatusUnauthorized:
		return fmt.Errorf("egress at %s wants its token: set %s or --token", host, envToken)
	case reply.StatusCode == http.StatusServiceUnavailable:
		return fmt.Errorf("%w at %s: %s", errUnavailable, host, message)
	case message == "404 page not found":
		return fmt.Errorf("%s has no such route; is it this egress's API?", host)
	}
	return errors.New(message)
}
