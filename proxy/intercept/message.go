package intercept

import (
	"bufio"
	"errors"
	"io"
	"maps"
	"net/http"
	"slices"
	"strings"

	"golang.org/x/net/http/httpguts"
)

// The lengths of a body that has no Content-Length.
const (
	chunked    = -1 // as in net/http
	untilClose = -2
)

var (
	errBadRequestLine = errors.New("the request line is malformed")
	errBadHost        = errors.New("the request does not name exactly one host, in ASCII")
)

// message is an HTTP/1 request or reply, as net/http has read it.
type message struct {
	head
	version  string
	closes   bool // it is the last on its connection
	body     io.Reader
	length   int64
	trailers func() head // call it once body has ended
}

// maxDeclaredTrailers bounds the names in a request's Trailer field, each of which becomes a map entry.
const maxDeclaredTrailers = 64

// skipBlankLines waits for the first byte of a request. Some clients send a blank line after a body.
func skipBlankLines(in input) error {
	for {
		next, err := in.Peek(1)
		if err != nil || next[0] != '\r' && next[0] != '\n' {
			return err
		}
		_, _ = in.Discard(1)
	}
}

// readRequest refuses whatever two servers could read as different requests.
func readRequest(in input, limits headLimits) (r request, m message, err error) {
	if err := skipBlankLines(in); err != nil {
		return r, m, err
	}
	var read *http.Request
	m.names, err = in.readHead(limits, func(from *bufio.Reader) (err error) {
		read, err = http.ReadRequest(from)
		return err
	})
	if err != nil {
		return r, m, err
	}
	if len(read.Trailer) > maxDeclaredTrailers {
		return r, m, errHeadTooLarge
	}
	m.header, m.version, m.closes, m.body, m.length = read.Header, read.Proto, read.Close, read.Body, read.ContentLength
	m.trailers = func() head { return trailersOf(read.Trailer) }
	// net/http lets chunking win over a length, and ignores it in HTTP/1.0. Other servers differ.
	ambiguous := m.has("Transfer-Encoding") && (m.has("Content-Length") || m.length != chunked)
	if ambiguous || read.ProtoMajor != 1 || !hasValidNames(m.header) {
		return r, m, errBadHead
	}
	m.restore(read.TransferEncoding, read.Trailer)
	if m.has("Host") {
		m.header.Set("Host", read.Host)
	}
	return request{method: read.Method, target: read.RequestURI, authority: read.Host, header: m.header, body: m.body, length: m.length}, m, nil
}

// reply is an HTTP/1 reply.
type reply struct {
	message
	status int
}

func readReply(in input, method string, limits headLimits) (r reply, err error) {
	var asked *http.Request // nil stands for a request whose reply may have a body
	if method == http.MethodHead {
		asked = &http.Request{Method: method}
	}
	var read *http.Response
	r.names, err = in.readHead(limits, func(from *bufio.Reader) (err error) {
		read, err = http.ReadResponse(from, asked) //nolint:bodyclose // closing would read the rest; the connection is closed instead
		return err
	})
	if err != nil {
		return r, err
	}
	r.line, r.header, r.version, r.status = read.Proto+" "+read.Status, read.Header, read.Proto, read.StatusCode
	r.closes, r.body, r.length = read.Close, read.Body, read.ContentLength
	r.trailers = func() head { return trailersOf(read.Trailer) }
	if read.ProtoMajor != 1 || r.status < http.StatusContinue || !httpguts.ValidHeaderFieldValue(r.line) || !hasValidNames(r.header) {
		return r, errBadHead
	}
	switch {
	case r.status == http.StatusSwitchingProtocols:
		r.body, r.length = in, untilClose
	case read.Body == http.NoBody:
		r.length = 0
	case r.length < 0 && read.TransferEncoding == nil:
		r.length = untilClose
	}
	r.restore(read.TransferEncoding, read.Trailer)
	if r.has("Connection") && r.header["Connection"] == nil {
		r.header.Set("Connection", "close")
	}
	return r, nil
}

// restore undoes what net/http does to a header that it reads.
func (h head) restore(encodings []string, declaredTrailers http.Header) {
	if !h.has("Cache-Control") {
		delete(h.header, "Cache-Control") // added for Pragma
	}
	if encodings != nil {
		h.header["Transfer-Encoding"] = encodings
	}
	if len(declaredTrailers) > 0 {
		h.header.Set("Trailer", strings.Join(slices.Sorted(maps.Keys(declaredTrailers)), ", "))
	}
}

// hasValidNames finds a name with a space, as in "Content-Length : 5", which net/http's readers let through.
func hasValidNames(header http.Header) bool {
	for name := range header {
		if !httpguts.ValidHeaderFieldName(name) {
			return false
		}
	}
	return true
}

func trailersOf(fields http.Header) head {
	maps.DeleteFunc(fields, func(name string, _ []string) bool { return !httpguts.ValidHeaderFieldName(name) })
	return head{header: fields}
}

// splitTarget returns the authority of an absolute target, and the path with the query of any target.
func splitTarget(target string) (authority, pathAndQuery string, err error) {
	if strings.ContainsFunc(target, func(c rune) bool { return c <= ' ' || c == 0x7f }) {
		return "", "", errBadRequestLine
	}
	if strings.HasPrefix(target, "/") || target == "*" {
		return "", target, nil
	}
	scheme, rest, _ := strings.Cut(target, "://")
	end := strings.IndexAny(rest+"/", "/?")
	authority, pathAndQuery = rest[:end], rest[end:]
	if !strings.EqualFold(scheme, "http") && !strings.EqualFold(scheme, "https") || authority == "" {
		return "", "", errBadRequestLine
	}
	if !strings.HasPrefix(pathAndQuery, "/") {
		pathAndQuery = "/" + pathAndQuery
	}
	return authority, pathAndQuery, nil
}

// removeH2C takes away an offer to switch to cleartext HTTP/2, whose requests would pass unread.
func removeH2C(header http.Header) {
	if header["Upgrade"] == nil {
		return
	}
	removeTokens(header, "Upgrade", func(token string) bool { return token == "h2c" || token == "h2" || strings.HasPrefix(token, "http/") })
	delete(header, "Http2-Settings")
	removeTokens(header, "Connection", func(token string) bool {
		return token == "http2-settings" || token == "upgrade" && header["Upgrade"] == nil
	})
}
