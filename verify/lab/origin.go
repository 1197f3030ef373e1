package lab

import (
	"bufio"
	"crypto/tls"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"strconv"
	"sync"
)

// Request is an HTTP request that an origin served.
type Request struct {
	Address    string // with the port, as it was dialled
	ServerName string // from TLS
	Host, Path string
	Proto      string
}

// Echo sends back all that it reads.
func Echo(conn net.Conn) { echo(conn, conn) }

func echo(to io.Writer, from io.Reader) {
	// Hiding the types prevents splice, which costs a pipe per connection.
	_, _ = io.CopyBuffer(struct{ io.Writer }{to}, struct{ io.Reader }{from}, make([]byte, 8<<10))
}

// ServeOrigin opens more TCP ports. The client's first byte picks the service:
// TLS (HTTP/1.1 and HTTP/2, under any name), HTTP for a capital letter, or else
// an echo. HTTP greets on any path, and /bytes/N sends that many bytes.
func (w *World) ServeOrigin(ports ...int) {
	w.lab.t.Helper()
	server := &http.Server{Handler: http.HandlerFunc(w.serveHTTP), ErrorLog: log.New(io.Discard, "", 0), ReadHeaderTimeout: Patience}
	secure := &tls.Config{GetCertificate: w.CA.Certificate, NextProtos: []string{"h2", "http/1.1"}}
	web := &connListener{conns: make(chan net.Conn), closed: make(chan struct{})}
	var wg sync.WaitGroup
	wg.Go(func() { _ = server.Serve(web) }) // returns when closed

	for _, port := range ports {
		w.Serve(port, func(conn net.Conn) {
			w.noteConnection(conn)
			peeked := &peekedConn{Conn: conn, reader: bufio.NewReader(conn), closed: make(chan struct{})}
			const tlsHandshake = 0x16
			switch first, err := peeked.reader.Peek(1); {
			case err != nil:
			case first[0] == tlsHandshake:
				web.deliver(tls.Server(peeked, secure), peeked.closed)
			case 'A' <= first[0] && first[0] <= 'Z':
				web.deliver(peeked, peeked.closed)
			default:
				echo(conn, peeked.reader)
			}
		})
	}
	w.lab.t.Cleanup(func() {
		server.Close()
		wg.Wait()
	})
}

func (w *World) serveHTTP(out http.ResponseWriter, r *http.Request) {
	request := Request{Address: localAddress(r), Host: r.Host, Path: r.URL.Path, Proto: r.Proto}
	if r.TLS != nil {
		request.ServerName = r.TLS.ServerName
	}
	w.requests.add(request)
	w.lastHeaders.Store(r.Host, r.Header.Clone())
	w.Mux.ServeHTTP(out, r)
}

func localAddress(r *http.Request) string {
	return r.Context().Value(http.LocalAddrContextKey).(net.Addr).String()
}

func greet(out http.ResponseWriter, r *http.Request) {
	out.Header().Set("Content-Type", "text/plain")
	fmt.Fprintf(out, "hello from %s at %s over %s\n", r.Host, localAddress(r), r.Proto)
}

func sendBytes(out http.ResponseWriter, r *http.Request) {
	left, err := strconv.ParseUint(r.PathValue("count"), 10, 40)
	if err != nil {
		http.Error(out, err.Error(), http.StatusBadRequest)
		return
	}
	out.Header().Set("Content-Length", strconv.FormatUint(left, 10))
	for chunk := make([]byte, 64<<10); left > 0 && err == nil; left -= uint64(len(chunk)) {
		chunk = chunk[:min(left, uint64(len(chunk)))]
		_, err = out.Write(chunk)
	}
}

// peekedConn is a connection whose first bytes were looked at.
type peekedConn struct {
	net.Conn
	reader *bufio.Reader
	once   sync.Once
	closed chan struct{}
}

func (c *peekedConn) Read(p []byte) (int, error) { return c.reader.Read(p) }

func (c *peekedConn) Close() error {
	defer c.once.Do(func() { close(c.closed) })
	return c.Conn.Close()
}

// connListener is a listener of connections that were accepted elsewhere.
type connListener struct {
	conns  chan net.Conn
	closed chan struct{}
}

// deliver hands conn to Accept, and returns when conn is done or the listener is closed.
func (l *connListener) deliver(conn net.Conn, done <-chan struct{}) {
	select {
	case l.conns <- conn:
	case <-l.closed:
	}
	select {
	case <-done:
	case <-l.closed:
	}
}

func (l *connListener) Accept() (net.Conn, error) {
	select {
	case conn := <-l.conns:
		return conn, nil
	case <-l.closed:
		return nil, net.ErrClosed
	}
}

func (l *connListener) Close() error {
	close(l.closed) // http.Server calls this once
	return nil
}

func (*connListener) Addr() net.Addr { return new(net.TCPAddr) }
