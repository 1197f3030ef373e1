package proxy

import (
	"fmt"
	"net/netip"
	"strings"

	"fastlet-egress/internal/policy"
)

// maxPreamble bounds a ClientHello or request head. A post-quantum ClientHello
// takes about 2 KiB.
const maxPreamble = 16 << 10

// stage is how far a preamble has got towards showing a name.
type stage uint8

const (
	settled  stage = iota // it shows a name, or never will
	possible              // nothing suggests a request, but one could still follow
	likely                // blank lines, or what looks like an HTTP method
	begun                 // a ClientHello or a request, not yet complete
)

// sniff reads the host that a preamble names. It never returns part of a name. Once
// it has returned settled or an error, further bytes do not change the result.
func sniff(data []byte) (policy.Name, stage, error) {
	if len(data) > 0 && data[0] == recordHandshake {
		return sniffTLS(data)
	}
	return sniffHTTP(data)
}

// host is what a client says it wants: a name or an IP address. An address counts as no name.
type host struct {
	name policy.Name
	addr netip.Addr
}

func parseHost(text string) (host, error) {
	literal := text
	if strings.HasPrefix(text, "[") && strings.HasSuffix(text, "]") {
		literal = text[1 : len(text)-1]
	}
	name, err := policy.ParseName(text)
	if err == nil {
		return host{name: name}, nil
	}
	if addr, notAddr := netip.ParseAddr(literal); notAddr == nil {
		return host{addr: addr}, nil
	}
	return host{}, fmt.Errorf("host %s: %w", policy.Quote(text), err)
}
