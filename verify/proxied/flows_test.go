package proxied

import (
	"crypto/tls"
	"encoding/json"
	"fmt"
	"io"
	"slices"
	"strings"
	"testing"

	"fastlet-egress/verify/lab"
)

// The kernel sees each of these connections too, and must not count it a second time.
func TestAConnectionThroughTheProxyIsOneFlow(t *testing.T) {
	t.Parallel()
	const size = 300 << 10
	p := newPod(t)
	p.World.Zone.Add("api.test", lab.Web2)
	roots := p.Intercept().Pool
	p.Egress.Start()
	p.World.Serve(echoPort, lab.Echo)
	box := p.Sandbox("a").Activate(lab.DefaultDeny(lab.Allow("good.test"), lab.Allow("api.test")))
	box.PutVault(lab.BearerVault("s3cret", "api.test")).Want(201)

	p.dial(box, lab.Web, echoPort).isReset(request("evil.test"))
	payload := request("good.test") + strings.Repeat("x", size)
	relay := p.dial(box, lab.Other, echoPort) // the proxy dials the name's address instead
	go io.WriteString(relay, payload)         //nolint:errcheck // the echo shows it
	relay.receives(payload)
	decrypted := tls.Client(p.dial(box, lab.Web2, 443), &tls.Config{ServerName: "api.test", RootCAs: roots})
	_, err := fmt.Fprintf(decrypted, "GET /bytes/%d HTTP/1.1\r\nHost: api.test\r\n\r\n", size)
	must(t, err)
	_, err = io.CopyN(io.Discard, decrypted, size)
	must(t, err)

	check := func(when string) {
		flows := p.flows()
		if len(flows) != 2 {
			t.Fatalf("%s: %+v", when, flows)
		}
		if want := (flow{"good.test", lab.Web, echoPort, 1, len(payload), len(payload)}); flows[1] != want {
			t.Errorf("%s, the relay is %+v, want %+v", when, flows[1], want)
		}
		if got := flows[0]; got != (flow{"api.test", lab.Web2, 443, 1, got.Sent, got.Received}) || got.Sent == 0 || got.Received/size != 1 {
			t.Errorf("%s, the decrypted connection is %+v", when, got)
		}
	}
	check("while open")
	relay.Close()
	decrypted.Close()
	p.awaitRelays(0)
	check("once closed")
}

type flow struct {
	Name, Address               string
	Port, Flows, Sent, Received int
}

func (p pod) flows() (flows []flow) {
	for line := range strings.Lines(p.Pod.MustRun("egress", "flows", "--json")) {
		var f flow
		must(p.t, json.Unmarshal([]byte(line), &f))
		flows = append(flows, f)
	}
	slices.SortFunc(flows, func(a, b flow) int { return strings.Compare(a.Name, b.Name) })
	return flows
}
