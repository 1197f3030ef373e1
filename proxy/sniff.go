package proxy

import (
	"bytes"
	"fmt"
	"net/netip"
	"strings"

	"fastlet-egress/internal/policy"
)

const (
	// maxPreamble bounds a ClientHello or request head. A post-quantum ClientHello
	// takes about 2 KiB, and a head with many cookies tens of KiB.
	maxPreamble = 64 << 10

	// maxFirstLine is how long a first line that looks nothing like a request is watched.
	maxFirstLine = 16 << 10
)

// stage is how far a preamble has got towards showing a name.
type stage uint8

const (
	settled  stage = iota // it shows a name, or never will
	possible              // nothing suggests a request, but one could still follow
	likely                // blank lines, or what looks like an HTTP method
	begun                 // a ClientHello or a request, not yet complete
)

// reading is what a preamble shows so far.
type reading struct {
	stage    stage
	protocol policy.Protocol
	preamble policy.Preamble
	host     host
	port     uint16 // that a proxy request asks for; zero if it gives none
}

// sniff reads the host that a preamble names. It never returns part of a name. Once
// it has returned settled or an error, further bytes do not change the result.
func sniff(data []byte) (reading, error) {
	read, err := sniffWeb(data)
	isSSH := bytes.HasPrefix(data, []byte("SSH-2.0-")) || bytes.HasPrefix(data, []byte("SSH-1.99-"))
	if !isSSH || err != nil || read.protocol != policy.OtherProtocol {
		return read, err
	}
	_, rest, whole := bytes.Cut(data, []byte("\n"))
	if !whole {
		return reading{stage: max(read.stage, possible)}, nil
	}
	// A lenient web server might skip the banner, so a request behind it is judged as that request.
	read, err = sniffWeb(rest)
	if read.protocol == policy.OtherProtocol && read.stage != begun {
		read.preamble = policy.Greeting
	}
	return read, err
}

// sniffWeb reads the protocols that name a host.
func sniffWeb(data []byte) (reading, error) {
	switch {
	case len(data) > 0 && data[0] == recordHandshake:
		return sniffTLS(data)
	case startsHTTP2(data):
		return sniffHTTP2(data)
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
