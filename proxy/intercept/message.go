package intercept

import (
	"errors"
	"net/http"
	"strconv"
	"strings"

	"golang.org/x/net/http/httpguts"
)

// The lengths of a body that has no Content-Length.
const (
	chunked    = -1
	untilClose = -2
)

var (
	errBadRequestLine = errors.New("the request line is malformed")
	errBadStatusLine  = errors.New("the status line is malformed")
	errBadFraming     = errors.New("the length of the body is ambiguous")
	errBadHost        = errors.New("the request does not name exactly one host, in ASCII")
)

// parseRequest refuses whatever two servers could read as different requests.
func parseRequest(h head) (r request, version string, err error) {
	r = request{header: h.header}
	var rest string
	r.method, rest, _ = strings.Cut(h.line, " ")
	r.target, version, _ = strings.Cut(rest, " ")
	if !httpguts.ValidHeaderFieldName(r.method) || r.target == "" || !isHTTP1(version) {
		return r, version, errBadRequestLine
	}
	if len(h.header["Host"]) > 1 {
		return r, version, errBadHost
	}
	r.authority = h.header.Get("Host")

	encodings := h.header["Transfer-Encoding"]
	if encodings == nil {
		r.length, err = contentLength(h.header, 0)
		return r, version, err
	}
	if len(encodings) > 1 || !strings.EqualFold(encodings[0], "chunked") || h.header["Content-Length"] != nil || version == "HTTP/1.0" {
		return r, version, errBadFraming
	}
	r.length = chunked
	return r, version, nil
}

func isHTTP1(version string) bool { return version == "HTTP/1.1" || version == "HTTP/1.0" }

// contentLength returns absent if the header has no length. It reduces equal lengths to one.
func contentLength(header http.Header, absent int64) (int64, error) {
	values := header["Content-Length"]
	if values == nil {
		return absent, nil
	}
	length, err := strconv.ParseUint(values[0], 10, 63)
	for _, value := range values {
		if err != nil || value != values[0] {
			return 0, errBadFraming
		}
	}
	header["Content-Length"] = values[:1]
	return int64(length), nil
}

// reply is the head of an HTTP/1 reply.
type reply struct {
	head
	version string
	status  int
	length  int64
}

func parseReply(h head, method string) (r reply, err error) {
	r = reply{head: h}
	var rest string
	r.version, rest, _ = strings.Cut(h.line, " ")
	code, _, _ := strings.Cut(rest, " ")
	r.status, err = strconv.Atoi(code)
	if err != nil || len(code) != 3 || r.status < http.StatusContinue || !isHTTP1(r.version) || !httpguts.ValidHeaderFieldValue(h.line) {
		return r, errBadStatusLine
	}
	encodings := strings.ToLower(strings.Join(h.header["Transfer-Encoding"], ","))
	switch {
	case method == http.MethodHead, r.status < http.StatusOK, r.status == http.StatusNoContent, r.status == http.StatusNotModified:
		return r, nil
	case encodings == "":
		r.length, err = contentLength(h.header, untilClose)
		return r, err
	case strings.HasSuffix(encodings, "chunked"):
		r.length = chunked
	default:
		r.length = untilClose
	}
	delete(h.header, "Content-Length")
	return r, nil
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
