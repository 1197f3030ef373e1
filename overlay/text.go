package overlay

import (
	"bufio"
	"bytes"
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"unicode"

	utf "golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

var (
	errNotText    = errors.New("not UTF-8 text, nor UTF-16 with a byte order mark; save it as UTF-8")
	errLineLength = fmt.Errorf("a line has at most %d bytes", MaxLineLength)
	errExpansion  = fmt.Errorf("the files hold more than %d MiB with gzip expanded", MaxTotalSize>>20)
)

// DecodeText returns a text file as UTF-8: it drops a byte order mark, and
// converts UTF-16 that has one.
func DecodeText(data []byte) ([]byte, error) {
	text, err := decode(bytes.NewReader(data))
	if err != nil {
		return nil, err
	}
	return io.ReadAll(text)
}

func decode(raw io.Reader) (io.Reader, error) {
	text := bufio.NewReader(transform.NewReader(raw, utf.BOMOverride(transform.Nop)))
	head, err := text.Peek(4)
	if err != nil && !errors.Is(err, io.EOF) {
		return nil, err
	}
	// UTF-32, UTF-16 without a byte order mark and most archives have a zero or a
	// control byte among their first four. An escape starts a colour code, which is a bad line.
	if bytes.ContainsFunc(head, func(r rune) bool { return r < ' ' && r != '\x1b' && !unicode.IsSpace(r) }) {
		return nil, errNotText
	}
	return text, nil
}

// expand decompresses data if it starts like gzip. Every byte that is read from the
// result is subtracted from bytesLeft, and reading fails once that is negative.
func expand(data []byte, bytesLeft *int) (io.Reader, error) {
	if err := checkNotArchive(data); err != nil {
		return nil, err
	}
	var content io.Reader = bytes.NewReader(data)
	if bytes.HasPrefix(data, []byte{0x1f, 0x8b}) {
		unzipped, err := gzip.NewReader(content)
		if err != nil {
			return nil, fmt.Errorf("damaged gzip data: %w", err)
		}
		content = unzipped
	}
	return &meteredReader{content, bytesLeft}, nil
}

type meteredReader struct {
	from      io.Reader
	bytesLeft *int
}

func (m *meteredReader) Read(p []byte) (int, error) {
	n, err := m.from.Read(p)
	*m.bytesLeft -= n
	if *m.bytesLeft < 0 {
		return 0, errExpansion
	}
	if err != nil && !errors.Is(err, io.EOF) {
		err = fmt.Errorf("damaged gzip data: %w", err)
	}
	return n, err
}

// lineSplitter is a bufio.SplitFunc for lines that end in LF, CRLF or CR. It
// yields a line that is too long once, cut to MaxLineLength+1 bytes.
type lineSplitter struct {
	afterCR    bool
	discarding bool
}

// splitterBuffer is the buffer size that holds the longest line, the LF before it and the byte after it.
const splitterBuffer = MaxLineLength + 2

func (s *lineSplitter) split(data []byte, atEOF bool) (advance int, line []byte, err error) {
	for advance < len(data) {
		if s.afterCR && data[advance] == '\n' {
			advance++
		}
		s.afterCR = false
		rest := data[advance:]
		end := indexLineEnd(rest)
		switch {
		case end >= 0:
			advance += end + 1
			s.afterCR = rest[end] == '\r'
			if !s.discarding {
				return advance, rest[:min(end, MaxLineLength+1)], nil
			}
			s.discarding = false
		case s.discarding:
			return len(data), nil, nil
		case len(rest) > MaxLineLength:
			s.discarding = true
			return len(data), rest[:MaxLineLength+1], nil
		case atEOF && len(rest) > 0:
			return len(data), rest, nil
		default:
			return advance, nil, nil
		}
	}
	return advance, nil, nil
}

func indexLineEnd(data []byte) int {
	for i, c := range data {
		if c == '\n' || c == '\r' {
			return i
		}
	}
	return -1
}

// entryOf returns a line without its comment and its surrounding white space.
func entryOf(line []byte) []byte {
	line = bytes.TrimFunc(line, isPadding)
	if len(line) == 0 || line[0] == '#' || line[0] == ';' || line[0] == '!' || isAdblockHeader(line) {
		return nil
	}
	for i, c := range line {
		if c == '#' || c == ';' {
			if entry := bytes.TrimRightFunc(line[:i], isPadding); len(entry) < i {
				return entry
			}
		}
	}
	return line
}

// isPadding includes the byte order marks in the middle of concatenated files,
// and the zero-width spaces that come with text pasted from a web page.
func isPadding(r rune) bool { return unicode.IsSpace(r) || r == '\ufeff' || r == '\u200b' }

func isAdblockHeader(line []byte) bool {
	const start = "[adblock"
	return line[len(line)-1] == ']' && len(line) > len(start) && bytes.EqualFold(line[:len(start)], []byte(start))
}
