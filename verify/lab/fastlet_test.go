package lab_test

import (
	"encoding/json"
	"fmt"
	"net/http"
	"slices"
	"sync"
	"testing"
	"time"

	"fastlet-egress/verify/lab"
)

// handler stands in for the daemon, and notes the calls that it gets.
type handler struct {
	mu       sync.Mutex
	instance string
	unready  int // probes still to fail
	refusals int // calls still to refuse
	calls    []string
}

func (h *handler) ServeHTTP(out http.ResponseWriter, r *http.Request) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if r.URL.Path == lab.StatusPath {
		fmt.Fprintf(out, `{"apiVersion":%q,"ready":%t,"instanceId":%q}`, lab.ActionsVersion, h.unready == 0, h.instance)
		h.unready = max(0, h.unready-1)
		return
	}
	var call struct {
		Operation string
		Binding   struct{ Input json.RawMessage }
		Hook      struct{ Name string }
	}
	if err := json.NewDecoder(r.Body).Decode(&call); err != nil {
		call.Operation = err.Error()
	}
	if call.Hook.Name != "" {
		call.Operation = call.Hook.Name
	}
	h.calls = append(h.calls, call.Operation+string(call.Binding.Input))
	if h.refusals > 0 {
		h.refusals--
		out.WriteHeader(http.StatusBadRequest)
	}
}

func (h *handler) with(f func()) {
	h.mu.Lock()
	defer h.mu.Unlock()
	f()
}

func TestFastlet(t *testing.T) {
	t.Parallel()
	l := lab.New(t)
	h := &handler{instance: "first"}
	server, listener := &http.Server{Handler: h}, l.Pod.Listen("127.0.0.1:18080")
	go func() { _ = server.Serve(listener) }()
	defer server.Close()
	box, fastlet := l.Sandbox("a"), l.Fastlet(5*time.Millisecond)
	expect := func(when string, want ...string) {
		t.Helper()
		fastlet.Settle()
		h.with(func() {
			if !slices.Equal(h.calls, want) {
				t.Errorf("%s: got %q, want %q", when, h.calls, want)
			}
			h.calls = nil
		})
	}
	const one, two, null = `SET_BINDING"1"`, `SET_BINDING"2"`, "SET_BINDINGnull"

	h.with(func() { h.refusals = 2 })
	fastlet.Bind(box, "1")
	fastlet.Reach(box, lab.RuntimeReady)
	expect("after two refusals", one, one, one, lab.RuntimeReady)

	h.with(func() { h.instance = "second" })
	expect("on a new instance", one, lab.RuntimeReady)

	fastlet.Reach(box, lab.DataPlaneReady)
	expect("at the last hook", lab.DataPlaneReady)

	fastlet.Bind(box, "2")
	expect("on a change of input", two)

	h.with(func() { h.unready = 1 })
	expect("after one failed probe", two, lab.RuntimeReady, lab.DataPlaneReady)

	fastlet.BindNull(box)
	expect("on a null input", null)
	fastlet.Bind(box, "1")
	expect("after a null input", one, lab.RuntimeReady, lab.DataPlaneReady)

	h.with(func() { h.refusals = 1 })
	fastlet.Remove(box).Want(http.StatusBadRequest)
	h.with(func() { h.instance = "third" })
	expect("after a failed removal", "REMOVE_BINDING")
}
