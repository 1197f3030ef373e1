package intercept

import (
	"errors"
	"maps"
	"net"
	"net/http"
	"slices"
	"strings"
	"time"

	"fastlet-egress/internal/policy"
)

// Spare is the TLS on an origin connection that an HTTP/1 client has left behind. It saves a later
// client of the same subject a handshake. The gate keeps it, and decides who may have it.
type Spare struct {
	Kind   SpareKind
	origin *http1Origin
}

// SpareKind says what an origin has proved in its handshake. No Spare has the zero kind.
type SpareKind struct {
	serverName policy.Name
	verified   bool
}

// isRepeatable reports whether a request can safely be sent twice. No other request takes a spare, because the
// origin may close the spare just as the request arrives. A client expects that of a kept-alive connection,
// but does not try again on one that it has just opened.
func (c *call) isRepeatable() bool {
	safe := c.method == http.MethodGet || c.method == http.MethodHead || c.method == http.MethodOptions
	return safe && c.length == 0 && !c.upgrade
}

// leaveOrigin offers the origin connection to later clients. Call it only between requests.
func (h *http1) leaveOrigin() {
	o := h.origin
	if o == nil || !h.secure || o.authenticated || o.in.Buffered() > 0 {
		return
	}
	h.origin = nil
	o.tcp.detach().Leave(&Spare{SpareKind{h.serverName, o.verified}, o})
}

// authenticatesConnection reports whether an origin may take all later requests on the connection for the same user's.
func authenticatesConnection(header http.Header) bool {
	bindsConnection := func(credentials string) bool {
		scheme, _, _ := strings.Cut(credentials, " ")
		return slices.ContainsFunc([]string{"NTLM", "Negotiate", "Nego2", "Kerberos"}, func(s string) bool { return strings.EqualFold(scheme, s) })
	}
	return slices.ContainsFunc(header["Authorization"], bindsConnection) || slices.ContainsFunc(header["Proxy-Authorization"], bindsConnection)
}

// repeatWithin keeps a request from being sent again long after it was judged. A spare that was closed shows within a round trip.
const repeatWithin = 10 * time.Second

// startOnSpare is startSending for the first request on a spare. If the origin closes the spare in place
// of a reply, it sends the request again on a new connection. It fails only if that cannot be made.
func (h *http1) startOnSpare(x *exchange) error {
	header := maps.Clone(x.asked.header) // sending uses it up
	sent := time.Now()
	h.startSending(x)
	_, err := x.origin.in.Peek(1)
	if err == nil || errors.Is(err, net.ErrClosed) || x.clientEnded.Load() || time.Since(sent) > repeatWithin {
		return nil
	}
	h.finish(x, false, nil)
	if err := h.replaceOrigin(x, false); err != nil {
		return originFailed(err)
	}
	x.asked.header = header
	h.startSending(x)
	return nil
}
