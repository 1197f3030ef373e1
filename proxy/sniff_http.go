package proxy

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"strconv"
	"strings"

	"fastlet-egress/internal/policy"
)

const (
	// Any token is a method. The common ones only help to tell the start of a
	// request from another protocol's first word.
	commonMethods = " GET HEAD POST PUT DELETE CONNECT OPTIONS TRACE PATCH "
	longestMethod = 20 // registered: UPDATEREDIRECTREF

	// What RFC 9112, section 3, lets a server take for the space in a request line.
	spaces  = " \t\v\f\r"
	version = "HTTP/"
)

var (
	errHostsDisagree = errors.New("the request names different hosts")
	errBadHead       = errors.New("the request head is malformed")
)

// sniffHTTP treats as a request whatever a lenient server would accept, and refuses
// a request whose host two servers could read differently.
func sniffHTTP(data []byte) (reading, error) {
	request := bytes.TrimLeft(data, "\r\n")
	if len(request) == 0 && len(data) > 0 {
		return reading{stage: likely}, nil
	}
	line, headers, whole := bytes.Cut(request, []byte("\n"))
	method, rest := cutField(line)
	if len(line) > 0 && len(method) == 0 || bytes.ContainsFunc(method, notToken) {
		return reading{stage: settled}, nil
	}
	if !whole {
		return reading{stage: stageOfLine(line, method, rest)}, nil
	}
	rest = bytes.TrimRight(rest, spaces)
	lastSpace := bytes.LastIndexAny(rest, spaces)
	switch hasVersion := hasPrefixFold(rest[lastSpace+1:], version); {
	case hasVersion && lastSpace < 0 && string(method) == "CONNECT":
		return reading{}, errBadHead // Go's server takes this for an empty target
	case !hasVersion || lastSpace < 0:
		return reading{stage: settled}, nil // the first line of SSH, SMTP, Redis and so on
	}
	headers, whole = cutHead(headers)
	if !whole {
		return reading{stage: begun, protocol: policy.HTTP1}, nil
	}
	var hosts hostClaims
	hosts.addTarget(method, bytes.TrimRight(rest[:lastSpace], spaces))
	hosts.addHeaders(headers)
	return hosts.reading(policy.HTTP1)
}

// stageOfLine rates a first line that has no end yet.
func stageOfLine(line, method, rest []byte) stage {
	if len(line) == 0 {
		return possible
	}
	if len(rest) == 0 {
		switch {
		case len(method) > longestMethod || !bytes.Equal(method, bytes.ToUpper(method)) || method[0] < 'A':
			return possible
		case strings.Contains(commonMethods, " "+string(line)):
			return begun
		}
		return likely
	}
	target, after := cutField(rest)
	if len(after) > 0 {
		if hasPrefixFold(after, version[:min(len(after), len(version))]) && (len(after) >= len(version) || looksLikeTarget(method, target)) {
			return begun
		}
		return possible
	}
	if looksLikeTarget(method, target) {
		return begun
	}
	return possible
}

func looksLikeTarget(method, target []byte) bool {
	const scheme = "http:"
	return target[0] == '/' || string(target) == "*" || string(method) == "CONNECT" || bytes.Contains(target, []byte("://")) ||
		strings.Contains(commonMethods, " "+string(method)+" ") && hasPrefixFold(target, scheme[:min(len(target), len(scheme)-1)])
}

// cutHead returns the lines before the first empty one.
func cutHead(data []byte) (headers []byte, whole bool) {
	size := 0
	for line := range bytes.Lines(data) {
		if string(line) == "\n" || string(line) == "\r\n" {
			return data[:size], true
		}
		size += len(line)
	}
	return nil, false
}

// hostClaims collects the places where a request names its host. All must agree.
type hostClaims struct {
	host    host
	port    uint16 // of the first claim, which is the target if that names a host
	claimed bool
	err     error

	proxyRequest bool
}

func (h *hostClaims) reading(p policy.Protocol) (reading, error) {
	if h.err != nil {
		return reading{}, h.err
	}
	read := reading{stage: settled, protocol: p, host: h.host}
	if h.proxyRequest {
		read.preamble, read.port = policy.ProxyRequest, h.port
	}
	return read, nil
}

func (h *hostClaims) fail(err error) {
	if h.err == nil {
		h.err = err
	}
}

// add takes "host" or "host:port". An empty authority is legal, and counts as no name.
func (h *hostClaims) add(authority []byte) {
	if h.err != nil {
		return
	}
	var claim host
	if len(authority) > 0 {
		var port uint16
		authority, port = cutPort(authority)
		if !h.claimed {
			h.port = port
		}
		var err error
		if claim, err = parseHost(string(authority)); err != nil {
			h.fail(err)
		}
	}
	if h.claimed && claim != h.host {
		h.fail(errHostsDisagree)
	}
	h.host, h.claimed = claim, true
}

// cutPort returns port zero if the authority has no valid port.
func cutPort(authority []byte) (host []byte, port uint16) {
	upToColon := bytes.TrimRight(authority, "0123456789")
	host, hasColon := bytes.CutSuffix(upToColon, []byte(":"))
	if !hasColon || authority[0] != '[' && bytes.Contains(host, []byte(":")) {
		return authority, 0
	}
	number, err := strconv.ParseUint(string(authority[len(upToColon):]), 10, 16)
	if err != nil {
		return host, 0
	}
	return host, uint16(number)
}

var defaultPorts = map[string]uint16{"http": policy.PortHTTP, "ws": policy.PortHTTP, "https": policy.PortHTTPS, "wss": policy.PortHTTPS}

func (h *hostClaims) addTarget(method, target []byte) {
	if bytes.IndexByte(target, '\r') >= 0 {
		h.fail(errBadHead)
	}
	if target[0] == '/' {
		return
	}
	scheme, authority, absolute := bytes.Cut(target, []byte("://"))
	if !absolute {
		if bytes.EqualFold(method, []byte("CONNECT")) {
			h.proxyRequest = true
			h.add(target)
		}
		return
	}
	if end := bytes.IndexAny(authority, "/?#"); end >= 0 {
		authority = authority[:end]
	}
	if bytes.IndexByte(authority, '\\') >= 0 { // some URL parsers end the host there
		h.fail(fmt.Errorf("target %s: %w", policy.Quote(string(target)), errBadHead))
	}
	h.proxyRequest = true
	h.add(authority[bytes.LastIndexByte(authority, '@')+1:])
	h.port = cmp.Or(h.port, defaultPorts[strings.ToLower(string(scheme))])
}

func (h *hostClaims) addHeaders(headers []byte) {
	for len(headers) > 0 {
		var field []byte
		field, headers = cutHeader(headers)
		for line := range bytes.Lines(field) {
			// Servers differ on whether a bare CR ends a line, and on whether an
			// indented line is a header of its own.
			_, isHost := hostValue(bytes.TrimLeft(line, " \t"))
			if isHost && isIndented(line) || bytes.IndexByte(line[:max(len(line)-2, 0)], '\r') >= 0 {
				h.fail(errBadHead)
			}
		}
		if value, isHost := hostValue(field); isHost {
			h.add(bytes.Trim(value, " \t\r\n"))
		}
	}
}

// cutHeader returns the first header with the lines folded into it. Every line
// of headers ends in LF.
func cutHeader(headers []byte) (field, rest []byte) {
	end := bytes.IndexByte(headers, '\n') + 1
	for isIndented(headers[end:]) {
		end += bytes.IndexByte(headers[end:], '\n') + 1
	}
	return headers[:end], headers[end:]
}

func hostValue(field []byte) (value []byte, isHost bool) {
	if !hasPrefixFold(field, "host") {
		return nil, false
	}
	return bytes.CutPrefix(bytes.TrimLeft(field[len("host"):], " \t"), []byte(":"))
}

func isIndented(line []byte) bool { return len(line) > 0 && (line[0] == ' ' || line[0] == '\t') }

func cutField(line []byte) (field, rest []byte) {
	end := bytes.IndexAny(line, spaces)
	if end < 0 {
		return line, nil
	}
	return line[:end], bytes.TrimLeft(line[end:], spaces)
}

func hasPrefixFold(data []byte, prefix string) bool {
	return len(data) >= len(prefix) && bytes.EqualFold(data[:len(prefix)], []byte(prefix))
}

// notToken reports whether RFC 9110 keeps r out of a method.
func notToken(r rune) bool {
	return r <= ' ' || r > '~' || strings.ContainsRune(`"(),/:;<=>?@[\]{}`, r)
}
