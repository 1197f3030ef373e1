package intercept

import (
	"bufio"
	"bytes"
	"io"
	"net/http"
	"testing"
)

// Whatever is forwarded, net/http's server reads as one request with the same host and body.
func FuzzForwardedRequest(f *testing.F) {
	for _, seed := range []string{
		"GET / HTTP/1.1\r\nHost: a\r\n\r\nGET /next HTTP/1.1\r\n\r\n",
		"\r\nPOST /x?y HTTP/1.0\nhost: a\nContent-Length: 2\nContent-Length: 2\nX: 1\n 2\n\nab",
		"PUT http://a/ HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: Chunked\r\n\r\n2;x\r\nab\r\n0\r\nSum: 1\r\n\r\n",
		"GET / HTTP/1.1\r\nConnection: Upgrade, HTTP2-Settings\r\nUpgrade: websocket, h2c\r\n\r\n",
	} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		ours, m, err := readRequest(newInput(bytes.NewReader(data)), headLimits{charge: func() error { return nil }})
		if err != nil {
			return
		}
		if _, _, err := splitTarget(ours.target); err != nil {
			return
		}
		removeH2C(ours.header)
		var sent, body bytes.Buffer
		out := bufio.NewWriter(&sent)
		m.line = ours.method + " " + ours.target + " " + m.version
		m.write(out)
		if writeBody(out, io.TeeReader(ours.body, &body), ours.length, m.trailers) != nil {
			return
		}
		forwarded := sent.String()
		in := bufio.NewReader(&sent)
		theirs, err := http.ReadRequest(in)
		if err != nil {
			return // a server that refuses the request does no harm
		}
		got, err := io.ReadAll(theirs.Body)
		if err != nil {
			return
		}
		if in.Buffered()+sent.Len() > 0 || !bytes.Equal(got, body.Bytes()) || theirs.Method != ours.method ||
			theirs.RequestURI != ours.target || theirs.URL.Host == "" && theirs.Host != ours.authority {
			t.Fatalf("%q was read as %+v with the body %q", forwarded, theirs, got)
		}
	})
}
