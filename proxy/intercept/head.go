package intercept

import (
	"bufio"
	"bytes"
	"errors"
	"maps"
	"net/http"
	"slices"
	"strings"

	"golang.org/x/net/http/httpguts"
)

// The limits of a request's or a reply's head, and of its trailers.
const (
	maxHead   = 64 << 10
	maxFields = 512

	// smallHead is how much of a head callCost pays for.
	smallHead = 8 << 10
)

// These errors quote nothing, because a head may hold a secret.
var (
	errHeadTooLarge = errors.New("the head has more than 64 KiB or 512 fields")
	errBadField     = errors.New("a header field is malformed")
)

// head is the first line and the header fields of an HTTP/1 message, or its trailers.
//
// net/http's reader cannot serve here. It forgets the order and the spelling of field names, adds
// Cache-Control to a request with Pragma, and hides a Content-Length that stands beside chunking.
type head struct {
	line   string   // empty in trailers
	names  []string // as they were written, in order
	header http.Header
}

// headReader reads one head. It calls charge before the head outgrows smallHead.
type headReader struct {
	in     *bufio.Reader
	charge func() error
	size   int
}

// readLine accepts a bare LF, and returns the line without its end.
func (r *headReader) readLine() (string, error) {
	var line []byte
	for {
		part, err := r.in.ReadSlice('\n')
		wasSmall := r.size <= smallHead
		r.size += len(part)
		if r.size > maxHead {
			return "", errHeadTooLarge
		}
		if wasSmall && r.size > smallHead {
			if err := r.charge(); err != nil {
				return "", err
			}
		}
		line = append(line, part...)
		if !errors.Is(err, bufio.ErrBufferFull) {
			return string(bytes.TrimSuffix(bytes.TrimSuffix(line, []byte("\n")), []byte("\r"))), err
		}
	}
}

// readHead skips the blank lines that some clients send after a body.
func (r *headReader) readHead() (h head, err error) {
	var line string
	for line == "" {
		if line, err = r.readLine(); err != nil {
			return h, err
		}
	}
	h, err = r.readFields()
	h.line = line
	return h, err
}

// readFields joins folded lines, so that the next reader cannot take one for a field of its own.
func (r *headReader) readFields() (head, error) {
	h := head{header: http.Header{}}
	for lines := 0; ; lines++ {
		line, err := r.readLine()
		switch {
		case err != nil || line == "":
			return h, err
		case lines == maxFields:
			return h, errHeadTooLarge
		case !httpguts.ValidHeaderFieldValue(line):
			return h, errBadField
		}
		if folded := line[0] == ' ' || line[0] == '\t'; folded && len(h.names) > 0 {
			values := h.header.Values(h.names[len(h.names)-1])
			values[len(values)-1] = trimSpace(values[len(values)-1] + " " + trimSpace(line))
			continue
		}
		name, value, found := strings.Cut(line, ":")
		if !found || !httpguts.ValidHeaderFieldName(name) {
			return h, errBadField
		}
		h.names = append(h.names, name)
		h.header.Add(name, trimSpace(value))
	}
}

func trimSpace(text string) string { return strings.Trim(text, " \t") }

// write writes the fields that were read in their order and spelling, and then the ones that
// were added. Errors show when out is flushed.
func (h head) write(out *bufio.Writer) {
	writeLine := func(parts ...string) {
		for _, part := range parts {
			_, _ = out.WriteString(part)
		}
		_, _ = out.WriteString("\r\n")
	}
	if h.line != "" {
		writeLine(h.line)
	}
	left := maps.Clone(h.header)
	for _, name := range h.names {
		key := http.CanonicalHeaderKey(name)
		if values := left[key]; len(values) > 0 {
			writeLine(name, ": ", values[0])
			left[key] = values[1:]
		}
	}
	maps.DeleteFunc(left, func(_ string, values []string) bool { return len(values) == 0 })
	for _, name := range slices.Sorted(maps.Keys(left)) {
		for _, value := range left[name] {
			writeLine(name, ": ", value)
		}
	}
	writeLine()
}

// closesConnection reports whether a message with this version and header is the last on its connection.
func closesConnection(version string, header http.Header) bool {
	connection := header["Connection"]
	return httpguts.HeaderValuesContainsToken(connection, "close") ||
		version == "HTTP/1.0" && !httpguts.HeaderValuesContainsToken(connection, "keep-alive")
}

// removeTokens takes the tokens that match out of a list-valued field, and leaves the field alone if none does.
func removeTokens(header http.Header, name string, matches func(token string) bool) {
	tokens := strings.Split(strings.Join(header[name], ","), ",")
	count := len(tokens)
	tokens = slices.DeleteFunc(tokens, func(token string) bool { return matches(strings.ToLower(trimSpace(token))) })
	switch len(tokens) {
	case count:
	case 0:
		delete(header, name)
	default:
		header.Set(name, trimSpace(strings.Join(tokens, ",")))
	}
}
