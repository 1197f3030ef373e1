package intercept

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"syscall"

	"fastlet-egress/internal/policy"
)

// Refusal is a reply that the proxy gives in place of the origin. Its text is shown to
// the sandbox and recorded, so it must hold no secret and none of the origin's bytes.
type Refusal struct {
	status int
	text   string
	detail string // if set, it is recorded in place of text

	// rule is set if the request was denied. Otherwise it was allowed, and failed.
	rule string

	// closes ends the connection, so that the client's next request starts afresh.
	closes bool
}

func (r *Refusal) Error() string { return r.text }

// Events give these as the rule when a request is refused before any policy is asked.
const (
	ruleMalformed   = "malformed"
	ruleMisdirected = "misdirected"
	ruleLimit       = "limit"
	ruleVault       = "vault"
)

// Denied is the refusal of a request whose host or address the rules deny.
func Denied(verdict policy.Verdict) *Refusal {
	return &Refusal{status: http.StatusForbidden, text: DenialText(verdict), rule: verdict.Rule(), closes: true}
}

// DenialText is the body of a 403. It names the rule as far as a sandbox may know it.
func DenialText(verdict policy.Verdict) string {
	return "The sandbox's egress policy denies this request (rule: " + verdict.PublicRule() + ")"
}

// Unreachable is the refusal of a request whose origin could not be resolved or dialled.
func Unreachable(cause error) *Refusal {
	return &Refusal{status: http.StatusBadGateway, text: "cannot reach the origin: " + cause.Error()}
}

// Busy is the refusal of a request that has met a limit.
func Busy(cause error) *Refusal {
	return &Refusal{status: http.StatusServiceUnavailable, text: cause.Error(), rule: ruleLimit}
}

// Malformed is the refusal of a request that cannot be read in only one way.
func Malformed(cause error) *Refusal {
	status := http.StatusBadRequest
	if errors.Is(cause, errHeadTooLarge) {
		status = http.StatusRequestHeaderFieldsTooLarge
	}
	return &Refusal{status: status, text: cause.Error(), rule: ruleMalformed, closes: true}
}

// originFailed passes a Refusal on, and describes any other error in words of our own.
// The errors of net/http and crypto/x509 quote what the origin has sent.
func originFailed(err error) *Refusal {
	if refusal, ok := errors.AsType[*Refusal](err); ok {
		return refusal
	}
	return &Refusal{status: http.StatusBadGateway, text: "the origin failed: " + describe(err)}
}

func is[E error](err error) bool {
	_, ok := errors.AsType[E](err)
	return ok
}

func describe(err error) string {
	invalid, isInvalid := errors.AsType[x509.CertificateInvalidError](err)
	switch {
	case is[x509.HostnameError](err):
		return "its certificate is not valid for this host name"
	case is[x509.UnknownAuthorityError](err):
		return "its certificate is signed by an unknown authority"
	case isInvalid && invalid.Reason == x509.Expired:
		return "its certificate has expired or is not valid yet"
	case is[*tls.CertificateVerificationError](err):
		return "its certificate cannot be verified"
	case is[tls.RecordHeaderError](err):
		return "it does not speak TLS"
	case errors.Is(err, io.EOF), errors.Is(err, io.ErrUnexpectedEOF):
		return "it closed the connection"
	case errors.Is(err, syscall.ECONNRESET), errors.Is(err, syscall.EPIPE):
		return "it reset the connection"
	case errors.Is(err, os.ErrDeadlineExceeded), errors.Is(err, syscall.ETIMEDOUT):
		return "it did not answer in time"
	case is[handshakeError](err):
		return "the TLS handshake failed"
	}
	for _, ours := range []error{errHeadTooLarge, errBadHead, errUnaskedUpgrade, errCompressed} {
		if errors.Is(err, ours) {
			return ours.Error()
		}
	}
	return "its reply is malformed or was cut off"
}

const plainText = "text/plain; charset=utf-8"

// HTTP1Reply is a whole plain-text reply of the proxy's own.
func HTTP1Reply(status int, text string, closes, withBody bool) []byte {
	reply := fmt.Appendf(nil, "HTTP/1.1 %d %s\r\nContent-Type: %s\r\nContent-Length: %d\r\nCache-Control: no-store\r\n",
		status, http.StatusText(status), plainText, len(text)+1)
	if closes {
		reply = append(reply, "Connection: close\r\n"...)
	}
	reply = append(reply, "\r\n"...)
	if withBody {
		reply = append(reply, text+"\n"...)
	}
	return reply
}
