package intercept

import (
	"bufio"
	"errors"
	"io"
	"net/http/httputil"
	"sync"
	"time"
)

// bufferSize is the payload of one TLS record.
const bufferSize = 16 << 10

// largePiece is the size of a read from which a body counts as a download.
const largePiece = bufferSize / 2

// A call borrows its buffers, so an idle connection holds none.
var (
	buffers = sync.Pool{New: func() any { return new([bufferSize]byte) }}
	writers = sync.Pool{New: func() any { return bufio.NewWriterSize(nil, bufferSize) }}
)

func borrowWriter(to io.Writer) *bufio.Writer {
	out := writers.Get().(*bufio.Writer)
	out.Reset(to)
	return out
}

func returnWriter(out *bufio.Writer) {
	out.Reset(nil)
	writers.Put(out)
}

// endNotifier calls atEnd when its reader ends, before the last bytes are passed on.
type endNotifier struct {
	io.Reader
	atEnd func()
}

func (r endNotifier) Read(p []byte) (int, error) {
	n, err := r.Reader.Read(p)
	if errors.Is(err, io.EOF) {
		r.atEnd()
	}
	return n, err
}

// download is a reply's body. After a large piece more is likely to follow at once, so that piece may wait for it.
type download struct {
	io.Reader
	to *gatherer
}

func (d download) Read(p []byte) (int, error) {
	const recordsInAPiece = 2 // with its framing, a whole piece is just too large for one
	n, err := d.Reader.Read(p)
	if n >= largePiece {
		d.to.hold(recordsInAPiece)
	}
	return n, err
}

// searchedBody makes the subject pay for the search through a body's bytes.
type searchedBody struct {
	io.Reader
	gate Gate
}

func (b searchedBody) Read(p []byte) (int, error) {
	n, err := b.Reader.Read(p)
	b.gate.Pace(searchWork * time.Duration(n))
	return n, err
}

// writeError is an error of a stream's destination, as opposed to its source.
type writeError struct{ error }

func (e writeError) Unwrap() error { return e.error }

// stream copies until the source ends. It flushes after every read, so that nothing waits for later bytes.
func stream(to io.Writer, from io.Reader, flush func() error) error {
	buf := buffers.Get().(*[bufferSize]byte)
	defer buffers.Put(buf)
	for {
		n, readErr := from.Read(buf[:])
		if n > 0 {
			_, err := to.Write(buf[:n])
			if err == nil {
				err = flush()
			}
			if err != nil {
				return writeError{err}
			}
		}
		if errors.Is(readErr, io.EOF) {
			return nil
		}
		if readErr != nil {
			return readErr
		}
	}
}

// writeBody streams an HTTP/1 body. Chunks are framed anew, so the receiver sees the end where we saw it.
func writeBody(out *bufio.Writer, body io.Reader, length int64, trailers func() head) error {
	if length != chunked {
		if err := stream(out, body, out.Flush); err != nil {
			return err
		}
		return flush(out)
	}
	chunks := httputil.NewChunkedWriter(out)
	if err := stream(chunks, body, out.Flush); err != nil {
		return err
	}
	_ = chunks.Close() // an error shows in the flush
	trailers().write(out)
	return flush(out)
}

func flush(out *bufio.Writer) error {
	if err := out.Flush(); err != nil {
		return writeError{err}
	}
	return nil
}
