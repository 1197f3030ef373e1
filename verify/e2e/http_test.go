package e2e

import (
	"bufio"
	"errors"
	"io"
	"net"
	"net/http"
	"os"
	"strings"
	"testing"
	"time"

	"fastlet-egress/verify/lab"
)

// rawRequest sends what a client has to say, which need not be a whole request.
func rawRequest(t *testing.T, l *lab.Lab, address, text string) net.Conn {
	t.Helper()
	conn, err := l.Pod.DialContext(t.Context(), "tcp", address)
	noError(t, err)
	t.Cleanup(func() { conn.Close() })
	noError(t, conn.SetDeadline(time.Now().Add(2*lab.Patience)))
	go func() { _, _ = io.WriteString(conn, text) }() // the server may stop reading
	return conn
}

func TestOversizedAndSlowRequestsAreCutOff(t *testing.T) {
	t.Parallel()
	const api, metrics = "127.0.0.1:18080", "127.0.0.1:18081"
	const put, post = "PUT /policy/a HTTP/1.1\r\nHost: x\r\n", "POST " + lab.ActionsPath + " HTTP/1.1\r\nHost: x\r\n"
	l := started(t)
	box := l.Sandbox("a").Activate(lab.DefaultAllow())
	slow := []net.Conn{
		rawRequest(t, l, api, ""),
		rawRequest(t, l, api, put),
		rawRequest(t, l, api, put+"Content-Length: 100\r\n\r\n"+`{"policy":{}}`),
		rawRequest(t, l, api, post+"Transfer-Encoding: chunked\r\n\r\n1\r\n{\r\n"),
		rawRequest(t, l, metrics, "GET /metrics HTTP/1.1\r\n"),
	}

	padding := strings.Repeat(" ", 1<<20)
	for request, want := range map[string]int{
		post + "Content-Length: 10000000000\r\n\r\n":                                                       http.StatusBadRequest,
		put + "Transfer-Encoding: chunked\r\n\r\n10000d\r\n" + `{"policy":{}}` + padding + "\r\n0\r\n\r\n": http.StatusBadRequest,
		put + "X-Padding: x" + padding[:100<<10] + "x\r\n\r\n":                                             http.StatusRequestHeaderFieldsTooLarge,
	} {
		reply, err := http.ReadResponse(bufio.NewReader(rawRequest(t, l, api, request)), nil)
		noError(t, err)
		if reply.Body.Close(); reply.StatusCode != want {
			t.Errorf("%.90q: got %d, want %d", request, reply.StatusCode, want)
		}
	}
	l.API.Call(http.MethodPut, box.PolicyPath(), `{"policy":`+strings.Repeat("[", 100000)).Want(http.StatusBadRequest)

	// A client that stalls half-way holds no lock on its subject.
	box.PutPolicy(lab.DefaultAllow()).OK(`"revision":2`)
	for i, conn := range slow {
		if _, err := io.Copy(io.Discard, conn); errors.Is(err, os.ErrDeadlineExceeded) {
			t.Errorf("slow client %d is still connected", i)
		}
	}
	wantPolicy(t, l, box, 2, "allow")

	rawRequest(t, l, api, put+"Content-Length: 100\r\n\r\n")
	l.Egress.Stop() // nor can it hold up a stop
}
