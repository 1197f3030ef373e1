package proxy

import (
	"fmt"
	"net/http"
	"slices"
	"testing"
	"time"

	"fastlet-egress/internal/events"
	"fastlet-egress/internal/policy"
	"fastlet-egress/proxy/intercept"
)

// wantFlows takes all records, each as "NAME ADDRESS:PORT FLOWS SENT RECEIVED".
func (w *world) wantFlows(want ...string) {
	w.t.Helper()
	var got []string
	for deadline := time.Now().Add(generous); time.Now().Before(deadline); time.Sleep(time.Millisecond) {
		got = nil
		for _, f := range w.history.Flows(events.FlowQuery{}).Flows {
			got = append(got, fmt.Sprintf("%s %s:%d %d %d %d", f.Name, f.Addr, f.Port, f.Flows, f.Sent, f.Received))
		}
		if slices.Equal(got, want) {
			return
		}
	}
	w.t.Fatalf("flows:\n got %q\nwant %q", got, want)
}

func TestARelayIsOneFlowToTheAddressThatWasDialled(t *testing.T) {
	w := newWeb(t, intercept.Config{})
	first, data := request("api.test"), noise(2<<20)
	client, origin := w.passes(boxA, "192.0.2.200:80", first)
	w.wantFlows(fmt.Sprint("api.test 192.0.2.1:80 1 ", len(first), " 5"))
	go origin.Write([]byte(data)) //nolint:errcheck // the client notices
	client.expect(data)
	talk(client, origin)
	client.reset()
	w.refuses(boxA, apiHTTP, request("denied.example"))
	w.awaitRelays(0)
	w.wantFlows(fmt.Sprint("api.test 192.0.2.1:80 1 ", len(first)+5, " ", len(data)+9))
}

func TestTheFlowOfARelayThatShowsItsNameLate(t *testing.T) {
	const to, banner = "192.0.2.1:7000", "220 hello\r\n"
	greeted := func(t *testing.T, adjust ...func(*Server)) (*world, peer) {
		w := newWorld(t, adjust...)
		w.bind(boxA, "allow", "deny denied.test")
		client, origin := w.connect(boxA, to), w.accept()
		origin.send(banner)
		client.expect(banner)
		return w, client
	}
	first := request("late.test")
	t.Run("is under that name", func(t *testing.T) {
		w, client := greeted(t)
		client.send(first)
		w.wantFlows(fmt.Sprint("late.test ", to, " 1 ", len(first), " ", len(banner)))
	})
	t.Run("is reported meanwhile, and counted once", func(t *testing.T) {
		w, client := greeted(t, func(s *Server) { s.timeouts.flowName = time.Millisecond })
		nameless := fmt.Sprint(" ", to, " 1 0 ", len(banner))
		w.wantFlows(nameless)
		client.send(first)
		w.wantFlows(nameless, fmt.Sprint("late.test ", to, " 0 ", len(first), " 0"))
	})
	t.Run("has only what passed before a denied name", func(t *testing.T) {
		w, client := greeted(t)
		client.send(request("denied.test"))
		client.expectReset()
		w.refuses(boxA, to, request("denied.test"))
		w.awaitRelays(0)
		w.wantFlows(fmt.Sprint(" ", to, " 1 0 ", len(banner)))
	})
}

func TestEachHostOfAConnectionThatIsReadIsOneFlow(t *testing.T) {
	w := newWeb(t, intercept.Config{})
	w.setPolicy(readOnly)
	client := w.open("", apiHTTP)
	for _, host := range []string{"other.test", "api.test", "other.test"} {
		client.send(request(host))
		w.acceptPlain().expect(request(host)).send(ok)
		client.expect(ok)
	}
	client.send(request("denied.example")).expectRefusal(http.StatusForbidden, "default").Close()
	w.awaitRelays(0)
	w.wantFlows(
		fmt.Sprint("api.test 192.0.2.1:80 1 ", len(request("api.test")), " ", len(ok)),
		fmt.Sprint("other.test 192.0.2.1:80 1 ", 2*len(request("other.test")), " ", 2*len(ok)),
	)
}

func TestAChainedFlowHasTheAddressThatTheSandboxAskedFor(t *testing.T) {
	w := newWeb(t, intercept.Config{}, func(s *Server) { s.cfg.Chain, s.chainDialer = chain{}, s.dialer })
	w.edit(func(rules *policy.Evaluator) { rules.Pod.Interception.Chained = true })
	client := w.open("", "192.0.2.200:80").send(request("api.test"))
	w.acceptPlain().expect("api.test:80\n" + request("api.test")).send(ok)
	client.expect(ok)
	w.wantFlows(fmt.Sprint("api.test 192.0.2.200:80 1 ", len(request("api.test")), " ", len(ok)))
}
