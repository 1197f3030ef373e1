package proxy

import (
	"crypto/tls"
	"fmt"
	"io"
	"testing"

	"golang.org/x/net/http2"

	"fastlet-egress/internal/budget"
	"fastlet-egress/proxy/intercept"
)

// downloadOverHTTP2 leaves a connection open, of whose client and origin only the sockets stay in memory.
func (w *web) downloadOverHTTP2(reply string) {
	const window = 1 << 20
	conn := tls.Client(w.connect(boxA, apiHTTPS), &tls.Config{ServerName: "api.test", RootCAs: w.proxyRoots, NextProtos: []string{"h2"}})
	client := w.wire(conn).send(http2.ClientPreface)
	framer := http2.NewFramer(client, client.in)
	must(w.t, framer.WriteSettings(http2.Setting{ID: http2.SettingInitialWindowSize, Val: window}))
	must(w.t, framer.WriteWindowUpdate(0, window))
	head := headerBlock(":method", "GET", ":scheme", "https", ":path", "/", ":authority", "api.test")
	must(w.t, framer.WriteHeaders(http2.HeadersFrameParam{StreamID: 1, BlockFragment: []byte(head), EndStream: true, EndHeaders: true}))
	origin := w.acceptTLS("api.test").expect(injectedRequest)
	go io.WriteString(origin, reply) //nolint:errcheck // the client notices
	for {
		frame, err := framer.ReadFrame()
		must(w.t, err)
		if data, isData := frame.(*http2.DataFrame); isData && data.StreamEnded() {
			return
		}
	}
}

func TestIdleHTTP2ConnectionsAreChargedWhatTheyHold(t *testing.T) {
	const count, size, keptOrigins = 64, 40 << 10, 16
	reply := fmt.Sprintf("HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s", size, noise(size))
	w := newWeb(t, intercept.Config{})
	w.setVault(secret, bearer, "api.test")
	before := memoryInUse()
	for range count {
		w.downloadOverHTTP2(reply)
	}
	w.awaitOrigins(keptOrigins)
	eventually(t, "the connections hold no more than they are charged", func() bool {
		held := (budget.Bytes(memoryInUse()) - budget.Bytes(before)) / count
		charged := relayCost.Heap + budget.Bytes(w.server.sessions.InUse()/count)
		t.Logf("each connection holds %d bytes, and is charged %d", held, charged)
		return held <= charged+charged/4 // the race detector makes stacks larger
	})
}
