package credentials

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"net/url"
	"path"
	"slices"
	"strconv"
	"strings"

	"fastlet-egress/internal/policy"
)

// endpoint is where a resolver listens: a Unix socket, or an HTTPS origin and a path prefix.
type endpoint struct {
	origin string // "https://host:port"; empty for a Unix socket
	path   string // of the socket, or the prefix; clean, and without a final slash
}

const maxEndpointBytes = 2048

var errEndpointForm = errors.New("want unix:///absolute/path or https://host[:port][/prefix], with no user, query or dot segment")

func parseEndpoint(text string) (*endpoint, error) {
	u, err := url.Parse(strings.TrimSpace(text))
	if err != nil || len(text) > maxEndpointBytes || u.User != nil || u.Opaque != "" || strings.ContainsAny(text, "?#") {
		return nil, errEndpointForm
	}
	// A path that a server could read in two ways would get round CREDENTIAL_RESOLVER_ALLOW.
	e := &endpoint{path: strings.TrimSuffix(u.Path, "/")}
	if e.path != "" && (path.Clean(e.path) != e.path || hasControl(e.path) || strings.ContainsAny(e.path, `%\;`)) {
		return nil, errEndpointForm
	}
	port, err := strconv.ParseUint(cmp.Or(u.Port(), "443"), 10, 16)
	switch {
	case u.Scheme == "unix" && u.Host == "" && e.path != "":
	case u.Scheme == "https" && u.Hostname() != "" && err == nil && port != 0:
		e.origin = "https://" + net.JoinHostPort(strings.ToLower(u.Hostname()), strconv.Itoa(int(port)))
	default:
		return nil, errEndpointForm
	}
	return e, nil
}

// covers compares whole hosts and whole path segments.
func (e *endpoint) covers(other *endpoint) bool {
	return e.origin == other.origin && strings.HasPrefix(other.path+"/", e.path+"/")
}

func (e *endpoint) hostPort() string { return strings.TrimPrefix(e.origin, "https://") }

func (e *endpoint) resolveURL() string {
	if e.origin == "" {
		return "http://resolver/resolve"
	}
	return e.origin + (&url.URL{Path: e.path + "/resolve"}).EscapedPath()
}

// checkEndpoint returns the endpoint of an exchange credential, if the settings permit it.
func (x *Exchanger) checkEndpoint(text string) (*endpoint, error) {
	e, err := parseEndpoint(text)
	switch {
	case err != nil:
		return nil, err
	case x == nil:
		return nil, errors.New("exchange credentials are not available")
	case x.cfg.Unusable != nil:
		return nil, fmt.Errorf("exchange credentials are not available: %w", x.cfg.Unusable)
	case len(x.allowed) > 0 && !slices.ContainsFunc(x.allowed, func(prefix *endpoint) bool { return prefix.covers(e) }):
		return nil, errors.New("not listed in CREDENTIAL_RESOLVER_ALLOW")
	case e.origin != "" && x.cfg.SigningKey == nil && x.tokens[e.origin].Reveal() == "":
		return nil, errors.New("an https resolver needs RESOLVER_SIGNING_KEY or RESOLVER_SIGNING_KEY_DIR")
	}
	if literal, err := netip.ParseAddrPort(e.hostPort()); err == nil {
		if err := x.checkAddress(literal); err != nil {
			return nil, err
		}
	}
	if len(x.allowed) == 0 {
		x.warnOnce.Do(func() {
			x.log.Warn("a vault names a credential resolver, and any is taken: set OPENSANDBOX_EGRESS_CREDENTIAL_RESOLVER_ALLOW to list yours")
		})
	}
	return e, nil
}

// checkAddress is asked about each address that is dialled, whatever name led to it.
func (x *Exchanger) checkAddress(to netip.AddrPort) error {
	addr := policy.EmbeddedIPv4(to.Addr())
	pod := cmp.Or(x.cfg.Pod(), new(policy.Pod))
	loopback := addr.IsLoopback() || addr.IsUnspecified()
	own := loopback || slices.Contains(pod.Addrs, addr)
	switch {
	case addr.IsLinkLocalUnicast():
		return errors.New("a resolver cannot be at a link-local address")
	case slices.ContainsFunc(pod.SlotNets, func(slots netip.Prefix) bool { return slots.Contains(addr) }):
		return errors.New("a resolver cannot be at an address of the sandboxes' network")
	case own && slices.Contains(x.cfg.OwnPorts, to.Port()):
		return errors.New("a resolver cannot be at one of egress's own ports")
	case loopback && len(x.allowed) == 0:
		return errors.New("a resolver at a loopback address must be listed in CREDENTIAL_RESOLVER_ALLOW")
	}
	return nil
}
