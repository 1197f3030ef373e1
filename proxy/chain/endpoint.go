// Package chain opens tunnels through the chained proxy: another HTTP proxy, such
// as a company's, through which allowed web traffic has to leave. It never falls
// back to a direct connection. Package policy decides what goes through it.
package chain

import (
	"cmp"
	"errors"
	"net"
	"net/netip"
	"net/url"
	"strconv"
	"strings"

	"fastlet-egress/internal/policy"
)

// Endpoint is where the chained proxy listens. The zero value is no proxy.
type Endpoint struct {
	TLS  bool
	Name policy.Name // empty if Addr is set
	Addr netip.Addr
	Port uint16
}

// ParseEndpoint reads http://host[:port] or https://host[:port]. Its errors
// never quote the text, in which somebody may have put a password.
func ParseEndpoint(text string) (Endpoint, error) {
	parsed, err := url.Parse(text)
	switch {
	case err != nil || parsed.Scheme != "http" && parsed.Scheme != "https" || parsed.Hostname() == "":
		return Endpoint{}, errors.New("want http://host[:port] or https://host[:port]")
	case parsed.User != nil:
		return Endpoint{}, errors.New("the URL must hold no user or password; they belong in UPSTREAM_PROXY_AUTH")
	case parsed.Path != "" && parsed.Path != "/" || strings.ContainsAny(text, "?#"):
		return Endpoint{}, errors.New("the URL must have no path, query or fragment")
	}
	e := Endpoint{TLS: parsed.Scheme == "https"}
	defaultPort := "80"
	if e.TLS {
		defaultPort = "443"
	}
	port, err := strconv.ParseUint(cmp.Or(parsed.Port(), defaultPort), 10, 16)
	if err != nil || port == 0 {
		return Endpoint{}, errors.New("the port must be from 1 to 65535")
	}
	e.Port = uint16(port)

	if addr, err := netip.ParseAddr(parsed.Hostname()); err == nil && addr.Zone() == "" && !addr.IsUnspecified() {
		e.Addr = addr.Unmap()
		return e, nil
	}
	// We apply no search list, so a name without a dot would never resolve.
	if e.Name, err = policy.ParseName(parsed.Hostname()); err != nil || !strings.Contains(string(e.Name), ".") {
		return Endpoint{}, errors.New("the host must be an IP address or a name with a dot")
	}
	return e, nil
}

// IsSet reports whether there is a chained proxy.
func (e Endpoint) IsSet() bool { return e != Endpoint{} }

func (e Endpoint) host() string {
	if e.Addr.IsValid() {
		return e.Addr.String()
	}
	return string(e.Name)
}

// String returns the host and the port.
func (e Endpoint) String() string { return net.JoinHostPort(e.host(), strconv.Itoa(int(e.Port))) }
