package inspect

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"strconv"
	"strings"

	"fastlet-egress/internal/policy"
)

// Target is where a flow to be explained goes: to a name or to an address.
type Target struct {
	Name     policy.Name
	Addr     netip.Addr
	Port     uint16 // zero for ICMP
	Protocol Protocol

	Absolute bool   // the name has a final dot, so the search list does not apply
	Method   string // of the request; empty unless the target is a URL or has been given a method
	Path     string // of the request, not decoded
	TLS      bool   // the scheme, or else a port other than 80, says that the client speaks TLS
	Upgrade  bool   // the URL is a WebSocket's
	SSH      bool   // the client starts with an SSH banner, and sends no name
}

// ParseTarget reads HOST, HOST:PORT or a URL. The port defaults to 443, and the protocol to TCP.
func ParseTarget(text, protocol string) (Target, error) {
	t := Target{Protocol: cmp.Or(Protocol(strings.ToLower(protocol)), TCP)}
	if t.Protocol != TCP && t.Protocol != UDP && t.Protocol != ICMP {
		return t, fmt.Errorf("protocol: %s: want tcp, udp or icmp", policy.Quote(protocol))
	}
	if err := t.read(strings.TrimSpace(text)); err != nil {
		return t, fmt.Errorf("target: %s: %w", policy.Quote(text), err)
	}
	return t, nil
}

// WithMethod sets the method of the request that is to be judged. A URL alone stands for GET.
func (t Target) WithMethod(method string) (Target, error) {
	if method == "" {
		return t, nil
	}
	if t.Protocol != TCP || t.SSH {
		return t, errors.New("method: only HTTP over TCP has one")
	}
	pattern, err := policy.ParseRequestPattern([]string{method}, nil)
	if err != nil {
		return t, fmt.Errorf("method: %w", errors.Unwrap(err))
	}
	t.Method, t.Path = pattern.Methods[0], cmp.Or(t.Path, "/")
	return t, nil
}

// readScheme notes what a URL says about the client's first bytes and its request.
func (t *Target) readScheme(text string) {
	scheme, rest, isURL := strings.Cut(text, "://")
	if !isURL {
		t.TLS = t.Port != policy.PortHTTP
		return
	}
	scheme = strings.ToLower(scheme)
	t.SSH = scheme == "ssh"
	t.TLS = scheme == "https" || scheme == "wss"
	t.Upgrade = scheme == "ws" || scheme == "wss"
	if !t.TLS && !t.Upgrade && scheme != "http" {
		return
	}
	// The path is cut out by hand, because url.Parse would change its escapes.
	if end := strings.IndexAny(rest, "?#"); end >= 0 {
		rest = rest[:end]
	}
	_, path, _ := strings.Cut(rest, "/")
	t.Method, t.Path = http.MethodGet, "/"+path
}

func (t *Target) read(text string) error {
	host, port, err := splitTarget(text)
	switch {
	case err != nil:
		return err
	case host == "":
		return errors.New("want HOST or HOST:PORT")
	case t.Protocol == ICMP && port != "":
		return errors.New("ICMP has no ports")
	case t.Protocol != ICMP:
		number, err := strconv.ParseUint(cmp.Or(port, "443"), 10, 16)
		if t.Port = uint16(number); err != nil || number == 0 {
			return errors.New("a port is a number from 1 to 65535")
		}
	}
	t.readScheme(text)
	if addr, err := netip.ParseAddr(host); err == nil {
		t.Addr = addr.Unmap().WithZone("")
		return nil
	}
	if strings.ContainsAny(host, "*/") {
		return errors.New("want one name or address, not a pattern or a range")
	}
	t.Absolute = strings.HasSuffix(host, ".")
	t.Name, err = policy.ParseName(host)
	return err
}

func splitTarget(text string) (host, port string, err error) {
	if !strings.Contains(text, "://") {
		if host, port, err := net.SplitHostPort(text); err == nil {
			return host, port, nil
		}
		return strings.TrimSuffix(strings.TrimPrefix(text, "["), "]"), "", nil
	}
	u, err := url.Parse(text)
	if err != nil {
		return "", "", errors.Unwrap(err)
	}
	port = cmp.Or(u.Port(), map[string]string{"http": "80", "ws": "80", "https": "443", "wss": "443", "ssh": "22"}[u.Scheme])
	if port == "" {
		return "", "", errors.New("this kind of URL needs a port")
	}
	return u.Hostname(), port, nil
}

func (t Target) host() string {
	if t.Addr.IsValid() {
		return t.Addr.String()
	}
	return string(t.Name)
}

func (t Target) flow(addr netip.Addr) policy.Flow {
	return policy.Flow{Addr: addr, TCP: t.Protocol == TCP, Port: t.Port}
}
