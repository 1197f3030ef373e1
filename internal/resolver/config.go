package resolver

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"os"
	"slices"
	"strings"
	"time"

	"fastlet-egress/internal/budget"
	"fastlet-egress/internal/cpu"
	"fastlet-egress/internal/policy"
)

// The values that a Config's zero fields take.
const (
	DefaultTimeout       = 2 * time.Second
	DefaultProbeInterval = 30 * time.Second
	DefaultCacheEntries  = 32768
	DefaultCacheBytes    = 16 << 20
)

const (
	maxResolvConfServers = 10
	maxResolvConfBytes   = 1 << 20
)

// Config says whom a Resolver asks. Only Servers is required.
type Config struct {
	Servers []netip.AddrPort // in order of preference
	Timeout time.Duration    // for one server, its retries included

	ProbeName     policy.Name // asked for A; if empty, the root is asked for NS
	ProbeInterval time.Duration

	Mark     uint32       // SO_MARK of upstream sockets, unless zero
	Unmarked []netip.Addr // servers that are asked without the mark

	// Memory pays for the cache, for upstream sockets and for parsing. If it is nil, there is no limit.
	Memory *budget.Account

	// Pacer makes a noisy subject wait before a large reply is parsed. If it is nil, none waits.
	Pacer *cpu.Pacer

	CacheEntries int
	CacheBytes   int

	Now func() time.Time // the clock for TTLs; time.Now if nil
}

func (c Config) withDefaults() (Config, error) {
	switch {
	case len(c.Servers) == 0:
		return c, errors.New("no upstream DNS server is configured")
	case c.Timeout < 0 || c.ProbeInterval < 0 || c.CacheEntries < 0 || c.CacheBytes < 0:
		return c, errors.New("the resolver's times and cache sizes cannot be negative")
	}
	c.Timeout = cmp.Or(c.Timeout, DefaultTimeout)
	c.ProbeInterval = cmp.Or(c.ProbeInterval, DefaultProbeInterval)
	c.CacheEntries = cmp.Or(c.CacheEntries, DefaultCacheEntries)
	c.CacheBytes = cmp.Or(c.CacheBytes, DefaultCacheBytes)
	if c.Now == nil {
		c.Now = time.Now
	}
	return c, nil
}

// ParseServers reads comma-separated IP addresses, each with an optional port.
// Repeats are dropped. Blank text gives no servers and no error.
func ParseServers(csv string) ([]netip.AddrPort, error) {
	var servers []netip.AddrPort
	for item := range strings.SplitSeq(csv, ",") {
		if item = strings.TrimSpace(item); item == "" {
			continue
		}
		server, err := parseServer(item)
		if err != nil {
			return nil, err
		}
		if !slices.Contains(servers, server) {
			servers = append(servers, server)
		}
	}
	return servers, nil
}

func parseServer(text string) (netip.AddrPort, error) {
	server, err := netip.ParseAddrPort(text)
	if err != nil {
		server, err = netip.ParseAddrPort(text + ":53")
	}
	if err != nil {
		server, err = netip.ParseAddrPort("[" + text + "]:53")
	}
	if err != nil {
		return netip.AddrPort{}, fmt.Errorf("%q is not an IP address with an optional port (a host name cannot be used)", text)
	}
	addr := server.Addr().Unmap()
	if server.Port() == 0 || addr.IsUnspecified() || addr.IsMulticast() {
		return netip.AddrPort{}, fmt.Errorf("%q cannot be the address of a DNS server", text)
	}
	return netip.AddrPortFrom(addr, server.Port()), nil
}

// ReadResolvConf returns up to ten name servers, loopback ones last, and the
// search domains. Like the C library it skips what it cannot read. A file
// without servers is no error, as its search domains are still of use.
func ReadResolvConf(path string) (servers []netip.AddrPort, search []policy.Name, err error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, nil, err
	}
	defer file.Close()
	text, err := io.ReadAll(io.LimitReader(file, maxResolvConfBytes+1))
	if err != nil {
		return nil, nil, err
	}
	if len(text) > maxResolvConfBytes {
		return nil, nil, fmt.Errorf("%s is larger than %d bytes", path, maxResolvConfBytes)
	}

	var loopback []netip.AddrPort
	for line := range strings.Lines(string(text)) {
		if comment := strings.IndexAny(line, "#;"); comment >= 0 {
			line = line[:comment]
		}
		fields := strings.Fields(line)
		if len(fields) < 2 {
			continue
		}
		switch fields[0] {
		case "search", "domain":
			search = parseDomains(fields[1:])
		case "nameserver":
			switch server, err := parseServer(fields[1]); {
			case err != nil || slices.Contains(servers, server) || slices.Contains(loopback, server):
			case server.Addr().IsLoopback():
				loopback = append(loopback, server)
			default:
				servers = append(servers, server)
			}
		}
	}
	servers = append(servers, loopback...)
	return servers[:min(len(servers), maxResolvConfServers)], search, nil
}

func parseDomains(fields []string) (domains []policy.Name) {
	for _, field := range fields {
		if domain, err := policy.ParseName(field); err == nil {
			domains = append(domains, domain)
		}
	}
	return domains
}
