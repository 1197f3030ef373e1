package proxy

import (
	"bufio"
	"io"
	"net/http"
	"strings"
	"testing"

	"golang.org/x/time/rate"

	"fastlet-egress/internal/policy"
)

// rejecting has deny.action set to reject, and never.test on line 7 of deny.always.
func rejecting(t *testing.T) *world {
	w := newWorld(t)
	target, err := policy.ParseTarget("never.test")
	must(t, err)
	var list policy.ListBuilder
	list.Add(target, "deny.always", 7)
	overlay := policy.Overlay{Reject: true, Deny: list.List()}
	w.bind(boxA, "deny", "allow gone.test", "deny bad.test")
	w.bind(boxB, "deny")
	w.with(func() { *w.subjects[boxA].Rules.Overlay, *w.subjects[boxB].Rules.Overlay = overlay, overlay })
	return w
}

func (p peer) expectForbidden(rule string) {
	p.t.Helper()
	reply, err := http.ReadResponse(bufio.NewReader(p), nil)
	must(p.t, err)
	defer reply.Body.Close()
	body, err := io.ReadAll(reply.Body)
	must(p.t, err)
	if reply.StatusCode != http.StatusForbidden || !strings.Contains(string(body), "(rule: "+rule+")") {
		p.t.Errorf("got %s %q, want a 403 that names %s", reply.Status, body, rule)
	}
	p.expectEOF()
	p.Close()
}

func TestADeniedRequestGetsA403(t *testing.T) {
	w := rejecting(t)
	for first, rule := range map[string]string{
		request("bad.test"):            "egress[1]",
		request("never.test"):          "deny.always",
		request("unlisted.test"):       "default",
		request("192.0.2.1"):           "default",
		connectRequest("bad.test:443"): "egress[1]",

		"PUT / HTTP/1.1\r\nHost: bad.test\r\n\r\n" + noise(4<<20): "egress[1]",
	} {
		client := w.connect(boxA, "192.0.2.1:80")
		client.send(first)
		client.expectForbidden(rule)
	}
	w.wantDialled()

	w.lease("192.0.2.1")
	client, origin := w.connect(boxA, "192.0.2.1:8080"), w.accept()
	client.send(request("bad.test"))
	client.expectForbidden("egress[1]")
	origin.expectReset()
	w.awaitRelays(0)
}

func TestOnlyADenialOfPlainHTTPGetsA403(t *testing.T) {
	w := rejecting(t)
	for _, first := range []string{hello("bad.test"), "\x00ping", request("gone.test"), request("a b"), http2Greeting + http2Request("host", "bad.test")} {
		w.refuses(boxA, "192.0.2.1:80", first)
	}
	w.lease("192.0.2.1")
	client, origin := w.connect(boxA, "192.0.2.1:25"), w.accept()
	origin.send("220 hello\r\n")
	client.expect("220 hello\r\n")
	client.send(request("bad.test"))
	client.expectReset()
}

func TestEachSubjectHasItsOwnRateOf403s(t *testing.T) {
	w := rejecting(t)
	w.server.rejections.byUID.Add("box-"+boxA.String(), rate.NewLimiter(0, 1))
	for _, box := range []peer{w.connect(boxA, "192.0.2.1:80"), w.connect(boxB, "192.0.2.1:80")} {
		box.send(request("unlisted.test"))
		box.expectForbidden("default")
		w.refuses(boxA, "192.0.2.1:80", request("unlisted.test"))
	}
}
