package intercept

import (
	"bufio"
	"bytes"
	"cmp"
	"errors"
	"io"
	"net/http"
	"slices"
	"strings"
)

// The limits of a request's or a reply's head.
const (
	maxHead   = 64 << 10
	maxFields = 512

	// smallHead is how much of a head callCost pays for.
	smallHead = 8 << 10

	usualFields = 8
)

// These errors quote nothing, because a head may hold a secret.
var (
	errHeadTooLarge = errors.New("the head has more than 64 KiB or 512 fields")
	errBadHead      = errors.New("the head is malformed, or the length of the body is ambiguous")
)

// head is the first line and the header fields of an HTTP/1 message, or its trailers.
type head struct {
	line   string   // empty in trailers
	names  []string // as they were written, in order; net/http forgets both
	header http.Header
}

// has reports whether the peer wrote a field, whatever net/http has made of it.
func (h head) has(name string) bool {
	return slices.ContainsFunc(h.names, func(written string) bool { return strings.EqualFold(written, name) })
}

// input is what arrives on an HTTP/1 connection. net/http parses it.
type input struct {
	*bufio.Reader
	source *headRecorder
}

func newInput(conn io.Reader) input {
	source := &headRecorder{conn: conn}
	return input{bufio.NewReader(source), source}
}

// headLimits are told when a head is about to take memory or time.
type headLimits struct {
	charge     func() error // before the head outgrows smallHead
	incomplete func()       // before waiting for the rest of the head; may be nil
}

// readHead runs one of net/http's readers within the limits of a head, and returns the
// names of the fields as they were written.
func (in input) readHead(limits headLimits, read func(*bufio.Reader) error) (names []string, err error) {
	buffered, _ := in.Peek(in.Buffered())
	names, whole := fieldNames(string(buffered))
	source := in.source
	source.recording = true
	defer func() { *source = headRecorder{conn: source.conn} }()
	if !whole {
		source.raw, source.charge = bytes.Clone(buffered), limits.charge
		if limits.incomplete != nil {
			limits.incomplete()
		}
	}
	if err := read(in.Reader); err != nil || source.err != nil {
		return nil, cmp.Or(source.err, errBadHead) // net/http's error would quote the head
	}
	if !whole {
		names, _ = fieldNames(string(source.raw))
	}
	if len(names) > maxFields {
		return nil, errHeadTooLarge
	}
	return names, nil
}

// fieldNames returns the names in the head that text starts with, and whether that head ends within text.
func fieldNames(text string) (names []string, whole bool) {
	names = make([]string, 0, usualFields)
	_, fields, _ := strings.Cut(text, "\n")
	for line := range strings.Lines(fields) {
		if line == "\n" || line == "\r\n" {
			return names, true
		}
		if line[0] != ' ' && line[0] != '\t' {
			name, _, _ := strings.Cut(line, ":")
			names = append(names, name)
		}
	}
	return names, false
}

// headRecorder keeps a copy of what is read while a head is being parsed, and bounds it.
type headRecorder struct {
	conn      io.Reader
	recording bool
	raw       []byte
	charge    func() error // nil once it has been called
	err       error        // why the head could not be read to its end
}

// Read is called while recording only if the head has not ended yet, so all of raw belongs to the head.
func (r *headRecorder) Read(p []byte) (n int, err error) {
	if !r.recording {
		return r.conn.Read(p)
	}
	switch {
	case r.err != nil:
	case len(r.raw) >= maxHead || bytes.Count(r.raw, []byte("\n")) > maxFields+1:
		r.err = errHeadTooLarge
	case len(r.raw)+len(p) > smallHead && r.charge != nil:
		r.err, r.charge = r.charge(), nil
	}
	if r.err != nil {
		return 0, r.err
	}
	n, err = r.conn.Read(p[:min(len(p), maxHead-len(r.raw))])
	r.raw = append(r.raw, p[:n]...)
	if n == 0 {
		r.err = err
	}
	return n, err
}

func trimSpace(text string) string { return strings.Trim(text, " \t") }

// write writes the fields that were read in their order and spelling, and then the ones that
// were added. It uses the header up. Errors show when out is flushed.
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
	left := h.header
	for _, name := range h.names {
		key := http.CanonicalHeaderKey(name)
		values := left[key]
		if len(values) > 0 {
			writeLine(name, ": ", values[0])
		}
		if len(values) > 1 {
			left[key] = values[1:]
		} else {
			delete(left, key)
		}
	}
	added := make([]string, 0, usualFields)
	for name := range left {
		added = append(added, name)
	}
	slices.Sort(added)
	for _, name := range added {
		for _, value := range left[name] {
			writeLine(name, ": ", value)
		}
	}
	writeLine()
}

// removeTokens takes the tokens that match out of a list-valued field, and leaves the field alone if none does.
func removeTokens(header http.Header, name string, matches func(token string) bool) {
	if header[name] == nil {
		return
	}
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
