package credentials

import (
	"io"
	"strings"
	"time"
)

// pauseBeforeRelease is longer than the gaps that a network leaves within one burst of a reply.
const pauseBeforeRelease = 300 * time.Millisecond

// Body redacts a body while it streams, so its length may change.
//
// The end of what has arrived may be the start of a secret, and has to wait. If only such bytes
// waited, the sizes of the pieces would tell a sandbox that fetches its own guesses which of them
// start like a secret. So the end of the last line always waits, until more comes or the origin
// pauses. After a pause only the start of a secret stays, and is dropped if the body fails there.
//
// The reader may leave a goroutine waiting in body.Read, so the caller must close the body's source.
func (r Redactor) Body(body io.Reader) io.Reader {
	return &redactingReader{body: body, scanner: scanner{secrets: r.secrets}}
}

type redactingReader struct {
	body io.Reader
	scanner
	held    string
	ready   []byte
	err     error
	pending chan piece // of a read that has outlasted a pause
}

type piece struct {
	text string
	err  error
}

func (r *redactingReader) Read(buf []byte) (int, error) {
	for len(r.ready) == 0 && r.err == nil && len(buf) > 0 {
		next, paused := r.readPiece(buf)
		input, keep := r.held+next.text, 0
		if r.err = next.err; !paused && r.err == nil {
			keep = r.openEnd(input)
		}
		var rest string
		r.ready, rest = r.redact(make([]byte, 0, len(input)), input, keep, r.err == io.EOF) //nolint:errorlint // a wrapped EOF is a failure
		r.held = strings.Clone(rest)
	}
	n := copy(buf, r.ready)
	r.ready = r.ready[n:]
	if len(r.ready) > 0 {
		return n, nil
	}
	r.ready = nil // an idle stream keeps no buffer
	return n, r.err
}

// openEnd is how many of the final bytes could belong to a secret, judged without looking at the secrets' values.
func (r *redactingReader) openEnd(input string) int {
	longest := 0
	for _, secrets := range r.secrets {
		longest = max(longest, secrets.longest)
	}
	return min(len(input)-1-strings.LastIndexByte(input, '\n'), longest)
}

// readPiece gives up after a pause if bytes are waiting. The next call then goes on with the same read.
func (r *redactingReader) readPiece(scratch []byte) (_ piece, paused bool) {
	if r.pending == nil && r.held == "" {
		n, err := r.body.Read(scratch)
		return piece{string(scratch[:n]), err}, false
	}
	var pause <-chan time.Time
	if r.pending == nil {
		pending, own := make(chan piece, 1), make([]byte, len(scratch))
		go func() {
			n, err := r.body.Read(own)
			pending <- piece{string(own[:n]), err}
		}()
		r.pending, pause = pending, time.After(pauseBeforeRelease)
	}
	select {
	case next := <-r.pending:
		r.pending = nil
		return next, false
	case <-pause:
		return piece{}, true
	}
}
