package intercept

import (
	"bufio"
	"errors"
	"io"
	"net"
	"net/http"
)

var errUnaskedUpgrade = errors.New("it switched protocols without being asked to")

// answer passes the reply on.
func (h *http1) answer(x *exchange) (keepAlive bool, err error) {
	out := borrowWriter(h.client)
	defer returnWriter(out)
	r, err := h.awaitReply(x, out)
	x.switched = err == nil && r.status == http.StatusSwitchingProtocols
	if x.upgrade {
		x.switches <- x.switched
	}
	if err != nil {
		return false, h.answerFailure(x, err)
	}
	x.recordReply(r.status)
	return h.forwardReply(x, r, out)
}

// awaitReply passes informational replies on, and returns the final one.
func (h *http1) awaitReply(x *exchange, out *bufio.Writer) (reply, error) {
	if _, err := x.origin.in.Peek(1); err != nil {
		if x.origin.reused {
			err = staleOriginError{err}
		}
		return reply{}, err
	}
	for {
		r, err := readReply(x.origin.in, x.method, headLimits{charge: x.chargeLargeHead})
		switch {
		case err != nil:
			return r, err
		case r.status == http.StatusSwitchingProtocols && !x.upgrade:
			return r, errUnaskedUpgrade
		case r.status >= http.StatusOK || r.status == http.StatusSwitchingProtocols:
			return r, x.checkRedactable(r.header, r.length != 0 && r.status >= http.StatusOK)
		}
		x.expectsContinue = x.expectsContinue && r.status != http.StatusContinue
		x.redactHead(&r.head)
		r.write(out)
		if err := flush(out); err != nil {
			return r, err
		}
	}
}

// staleOriginError means that the origin closed a kept-alive connection just as a request was sent on it.
type staleOriginError struct{ error }

func (e staleOriginError) Unwrap() error { return e.error }

func (h *http1) answerFailure(x *exchange, err error) error {
	refusal := x.clientError.Load()
	if refusal == nil && (errors.Is(err, net.ErrClosed) || is[writeError](err)) {
		return err // the client has gone, or the connection was cut
	}
	if refusal == nil {
		refusal = originFailed(err)
	}
	x.recordRefusal(refusal)
	if is[staleOriginError](err) && refusal.rule == "" {
		return nil // clients know a bare close of a kept-alive connection, and try again where that is safe
	}
	_, err = h.client.Write(HTTP1Reply(refusal.status, refusal.text, true, x.method != http.MethodHead))
	return err
}

func (h *http1) forwardReply(x *exchange, r reply, out *bufio.Writer) (keepAlive bool, err error) {
	// An origin that answers without asking for the body may not expect that body any more,
	// and would take it for another request, which nobody has judged.
	bodyInDoubt := x.expectsContinue && !x.requestRead.Load()
	keepAlive = !x.asked.closes && !bodyInDoubt && !r.closes && r.length != untilClose

	x.replyRead.Store(r.length == 0)
	var body io.Reader = endNotifier{r.body, func() { x.replyRead.Store(!x.switched) }}
	length := r.length
	if x.redactsBodies() && !x.switched && length != 0 {
		body = x.redactBody(body)
		if length > 0 {
			length = h.dropLength(x, r)
			keepAlive = keepAlive && length == chunked
		}
	}
	x.redactHead(&r.head)
	r.write(out)
	if length <= 0 || x.origin.in.Buffered() == 0 {
		err = flush(out) // the body may take a while
	}
	if err == nil && length != 0 {
		err = writeBody(out, download{body, h.toClient}, length, func() head {
			trailers := r.trailers()
			x.redactHead(&trailers)
			return trailers
		})
		h.toClient.flush()
	}
	x.recordCutOff(err)
	return keepAlive && err == nil, err
}

// dropLength frames a reply whose body may change its length, and returns the new framing.
func (h *http1) dropLength(x *exchange, r reply) int64 {
	delete(r.header, "Content-Length")
	if x.asked.version == "HTTP/1.0" || r.version == "HTTP/1.0" {
		r.header.Set("Connection", "close")
		return untilClose
	}
	r.header.Set("Transfer-Encoding", "chunked")
	return chunked
}
