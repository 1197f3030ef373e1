package intercept

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"log"
	"maps"
	"net"
	"net/http"
	"net/http/httptrace"
	"net/textproto"
	"net/url"
	"slices"
	"strings"
	"sync"
	"time"

	"fastlet-egress/internal/background"
	"fastlet-egress/internal/budget"
)

const (
	maxStreams = 100

	// uploadWindow is what a client may send ahead on one stream, and uploadWindows on all together.
	uploadWindow  = 64 << 10
	uploadWindows = 1 << 20

	// windowsPerOrigin is how many streams' download windows one origin connection may fill.
	windowsPerOrigin = 4

	maxFrame = 16 << 10
)

// HTTP2Cost is what an HTTP/2 connection holds beyond an HTTP/1 one: net/http's goroutines, its
// header tables, and the buffer of the largest frame that it has written.
const HTTP2Cost = 32 * budget.KiB

// quiet discards what net/http would log about a client's protocol errors.
var quiet = log.New(io.Discard, "", 0)

// http2 serves an HTTP/2 client with net/http, which runs a goroutine for each stream. The origin
// may speak either version. Its connections belong to this one client, and so to one subject.
type http2 struct {
	*session

	// Later requests wait until the first has a connection, which closes connected. Until then it
	// is unknown whether the origin multiplexes, and every request would dial for itself.
	firstDial sync.Once
	connected chan struct{}

	mu         sync.Mutex               // guards the fields below
	transports map[bool]*http.Transport // by whether the origin must be verified
	streams    int
	origins    []*originConn // some may be closed
	idleTimer  *time.Timer
}

func (h *http2) serve(client *tls.Conn) error {
	if err := h.gate.Charge(HTTP2Cost); err != nil {
		return err
	}
	defer h.gate.Release(HTTP2Cost)
	listener := &oneConnection{conn: client, local: client.LocalAddr(), closed: make(chan struct{})}
	server := &http.Server{
		Handler: h, ErrorLog: quiet, DisableGeneralOptionsHandler: true, MaxHeaderBytes: maxHead, IdleTimeout: h.timeouts.idle,
		HTTP2: &http.HTTP2Config{
			MaxConcurrentStreams: maxStreams, MaxReadFrameSize: maxFrame,
			MaxReceiveBufferPerStream: uploadWindow, MaxReceiveBufferPerConnection: uploadWindows,
		},
		ConnState: func(_ net.Conn, state http.ConnState) {
			if state == http.StateClosed {
				_ = listener.Close()
			}
		},
	}
	_ = server.Serve(listener) // ends when the listener is closed
	return nil
}

// oneConnection is a listener that accepts one connection which exists already.
type oneConnection struct {
	conn   net.Conn
	local  net.Addr
	closed chan struct{}
	once   sync.Once
}

func (l *oneConnection) Accept() (net.Conn, error) {
	if conn := l.conn; conn != nil {
		l.conn = nil
		return conn, nil
	}
	<-l.closed
	return nil, net.ErrClosed
}

func (l *oneConnection) Close() error {
	l.once.Do(func() { close(l.closed) })
	return nil
}

func (l *oneConnection) Addr() net.Addr { return l.local }

func (h *http2) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	background.GrowStack()
	c := h.newCall()
	defer c.release()
	c.request = request{method: r.Method, target: r.RequestURI, authority: r.Host, header: r.Header, body: r.Body, length: r.ContentLength}
	// net/http keeps the request until the reply has been sent, which may be after its charge has ended.
	c.header = maps.Clone(r.Header)
	clear(r.Header)
	control := http.NewResponseController(w)
	defer func() { _ = control.SetWriteDeadline(time.Now().Add(h.timeouts.body)) }() // HTTP/2 supports it
	if err := h.openStream(c, r); err != nil {
		c.recordRefusal(originFailed(err))
		panic(http.ErrAbortHandler) // a reply could be left waiting for the client, with nothing charged for it
	}
	defer h.closeStream()
	err := h.forward(c, w, r)
	if err == nil {
		return
	}
	if r.Context().Err() != nil {
		return // the client has gone
	}
	refusal := originFailed(err)
	c.recordRefusal(refusal)
	clear(w.Header())
	w.Header().Set("Cache-Control", "no-store")
	if refusal.closes {
		w.Header().Set("Connection", "close") // net/http turns this into a GOAWAY
	}
	http.Error(w, refusal.text, refusal.status)
	_ = control.SetWriteDeadline(time.Now().Add(h.timeouts.body))
	_ = control.Flush() // here, so that the request stays charged while a client that does not read holds it up
}

// forward returns an error only while the client can still be given a reply.
func (h *http2) forward(c *call, w http.ResponseWriter, r *http.Request) error {
	if err := c.judge(); err != nil {
		return err
	}
	removeOverrides(r.Trailer) // net/http fills in only the trailers that are declared here
	if err := h.inject(c, w); err != nil {
		return err
	}
	if path, _, _ := strings.Cut(c.target, "?"); strings.HasPrefix(path, "//") && rawURL("", path).EscapedPath() != path {
		return Malformed(errors.New("a path that starts with // must have its special characters escaped"))
	}
	answer, err := h.roundTrip(c, w, r)
	if err != nil {
		return err
	}
	defer answer.Body.Close()
	hasBody := answer.ContentLength != 0 && r.Method != http.MethodHead
	if answer.StatusCode == http.StatusSwitchingProtocols {
		return errUnaskedUpgrade
	}
	if err := c.checkRedactable(answer.Header, hasBody); err != nil {
		return err
	}
	c.recordReply(answer.StatusCode)
	if err := h.writeReply(c, w, answer, hasBody); err != nil {
		if r.Context().Err() == nil {
			c.recordCutOff(err)
		}
		panic(http.ErrAbortHandler) // the way to make net/http reset the stream
	}
	return nil
}

// inject limits the time for a body that a substitution needs. HTTP/2 supports deadlines, so setting one does not fail.
func (h *http2) inject(c *call, w http.ResponseWriter) error {
	if c.needsBody() {
		control := http.NewResponseController(w)
		_ = control.SetReadDeadline(time.Now().Add(h.timeouts.body))
		defer func() { _ = control.SetReadDeadline(time.Time{}) }()
	}
	_, err := c.inject()
	return err
}

// openStream charges for what the stream's windows let either side send ahead.
func (h *http2) openStream(c *call, r *http.Request) error {
	if len(r.Trailer) > maxDeclaredTrailers {
		return Malformed(errHeadTooLarge)
	}
	if err := c.start(); err != nil {
		return err
	}
	h.gate.Pace(streamWork)
	const perField = 64
	var size int
	for name, values := range c.header {
		size += perField + len(name)
		for _, value := range values {
			size += len(value)
		}
	}
	if err := c.charge(uploadWindow + 2*budget.Bytes(size+len(c.target))); err != nil {
		return err
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.streams < windowsPerOrigin {
		if err := h.gate.Charge(h.cfg.DownloadWindow); err != nil {
			return err
		}
	}
	h.streams++
	return nil
}

func (h *http2) hasOneStream() bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.streams == 1
}

func (h *http2) closeStream() {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.streams--
	if h.streams < windowsPerOrigin {
		h.gate.Release(h.cfg.DownloadWindow)
	}
	idlesBriefly := func(o *originConn) bool { return o.idleLimit() < idleOriginLimit }
	switch {
	case h.streams > 0 || !slices.ContainsFunc(h.origins, idlesBriefly):
	case h.idleTimer == nil:
		h.idleTimer = time.AfterFunc(idleLargeOriginLimit, h.closeIdleOrigins)
	default:
		h.idleTimer.Reset(idleLargeOriginLimit)
	}
}

// closeIdleOrigins comes before the transports' own limit, which cannot differ between connections.
func (h *http2) closeIdleOrigins() {
	var transports []*http.Transport
	h.mu.Lock()
	if h.streams == 0 {
		transports = slices.Collect(maps.Values(h.transports))
	}
	h.mu.Unlock()
	for _, transport := range transports {
		transport.CloseIdleConnections()
	}
}

func (h *http2) dialOrigin(to Target, verify bool) (net.Conn, error) {
	dialled, _, err := h.gate.Dial(to, SpareKind{})
	if err != nil {
		return nil, err
	}
	origin := &originConn{Origin: dialled, session: h.session}
	origin.large.Store(true)
	h.mu.Lock()
	h.origins = append(slices.DeleteFunc(h.origins, (*originConn).isClosed), origin)
	h.mu.Unlock()
	return h.handshake(origin, verify, "h2", "http/1.1")
}

type targetKey struct{}

// roundTrip sends the request with nothing that net/http would add by itself.
func (h *http2) roundTrip(c *call, w http.ResponseWriter, r *http.Request) (*http.Response, error) {
	connected := make(chan struct{})
	gotConn := sync.OnceFunc(func() { close(connected) })
	defer gotConn()
	// replying keeps a late informational reply away from w once the handler has moved on.
	var replying sync.Mutex
	var replied bool
	defer func() {
		replying.Lock()
		defer replying.Unlock()
		replied = true
	}()
	ctx := httptrace.WithClientTrace(context.WithValue(r.Context(), targetKey{}, c.to), &httptrace.ClientTrace{
		GotConn: func(httptrace.GotConnInfo) { gotConn() },
		Got1xxResponse: func(status int, header textproto.MIMEHeader) error {
			replying.Lock()
			defer replying.Unlock()
			if !replied {
				writeHeader(c, w, status, http.Header(header))
				clear(w.Header())
			}
			return nil
		},
	})
	first := false
	h.firstDial.Do(func() { h.connected, first = connected, true })
	if !first {
		<-h.connected
	}
	out := &http.Request{
		Method: c.method, URL: rawURL(string(h.serverName), c.target), Host: c.authority,
		Header: c.header, ContentLength: c.length, Trailer: r.Trailer,
	}
	if c.length < 0 {
		// Otherwise the transport probes the body on another goroutine, whose end fills Trailer while the transport reads that map.
		out.TransferEncoding = []string{"chunked"}
	}
	if c.length != 0 {
		// Closing must interrupt a read, or a reply that ends first would wait for the client.
		out.Body = struct {
			io.Reader
			io.Closer
		}{c.body, r.Body}
	}
	if c.header["User-Agent"] == nil {
		c.header["User-Agent"] = nil
	}
	return h.transport(c.match != nil).RoundTrip(out.WithContext(ctx))
}

// rawURL makes net/http send a target as it is.
func rawURL(host, target string) *url.URL {
	path, query, hasQuery := strings.Cut(target, "?")
	u := &url.URL{Scheme: "https", Host: host, Opaque: path, RawQuery: query, ForceQuery: hasQuery}
	if strings.HasPrefix(path, "//") { // an opaque part would be read as an authority
		u.Opaque, u.RawPath = "", path
		u.Path, _ = url.PathUnescape(path) // net/http has refused a path with an invalid escape
	}
	return u
}

func (h *http2) transport(withSecret bool) *http.Transport {
	verify := withSecret || !h.cfg.Insecure
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.transports[verify] != nil {
		return h.transports[verify]
	}
	window := int(h.cfg.DownloadWindow)
	h.transports[verify] = &http.Transport{
		DialTLSContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
			return h.dialOrigin(ctx.Value(targetKey{}).(Target), verify)
		},
		ForceAttemptHTTP2: true, DisableCompression: true, MaxResponseHeaderBytes: maxHead,
		MaxIdleConnsPerHost: maxStreams, IdleConnTimeout: idleOriginLimit,
		HTTP2: &http.HTTP2Config{
			StrictMaxConcurrentRequests: true, MaxReadFrameSize: maxFrame,
			MaxReceiveBufferPerStream: window, MaxReceiveBufferPerConnection: windowsPerOrigin * window,
		},
	}
	return h.transports[verify]
}

// hopByHop are the fields of an HTTP/1 reply that HTTP/2 forbids.
var hopByHop = []string{"Connection", "Keep-Alive", "Proxy-Connection", "Transfer-Encoding", "Upgrade"}

func writeHeader(c *call, w http.ResponseWriter, status int, header http.Header) {
	c.redactHeader(header)
	for _, name := range hopByHop {
		delete(header, name)
	}
	for _, name := range []string{"Date", "Content-Type", "Content-Length"} {
		w.Header()[name] = nil // or net/http would add it
	}
	maps.Copy(w.Header(), header)
	w.WriteHeader(status)
}

func (h *http2) writeReply(c *call, w http.ResponseWriter, answer *http.Response, hasBody bool) error {
	var body io.Reader = answer.Body
	if hasBody && c.redactsBodies() {
		body = c.redactBody(body)
		delete(answer.Header, "Content-Length")
	}
	for name := range answer.Trailer {
		answer.Header.Add("Trailer", name)
	}
	writeHeader(c, w, answer.StatusCode, answer.Header)
	// gRPC reports an error in a reply that ends with its HEADERS frame, so that one is left to net/http.
	flush := http.NewResponseController(w).Flush
	short := answer.ContentLength >= 0 && answer.ContentLength < largePiece && answer.Request.Method != http.MethodHead
	if hasBody || answer.Header["Grpc-Status"] == nil {
		if short && h.hasOneStream() {
			// net/http writes the headers, any body and the stream's end one by one. With more streams it joins frames itself.
			h.toClient.hold(1 + int32(min(answer.ContentLength, 1)))
		}
		if err := flush(); err != nil {
			return writeError{err}
		}
	}
	if err := stream(w, download{body, c.toClient}, flush); err != nil && !errors.Is(err, http.ErrBodyNotAllowed) {
		return err
	}
	if !short {
		h.toClient.hold(0) // the stream's end must not wait
	}
	c.redactHeader(answer.Trailer)
	for name, values := range answer.Trailer {
		w.Header()[http.TrailerPrefix+name] = values
	}
	return nil
}
