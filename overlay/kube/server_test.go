package kube

import (
	"context"
	"encoding/json"
	"encoding/pem"
	"fmt"
	"maps"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"fastlet-egress/internal/budget"
	"fastlet-egress/overlay"
)

// apiServer stands in for the faults that a real one, which verify/kube runs,
// does not show on demand. All its ConfigMaps are in the namespace "ns".
type apiServer struct {
	memory *budget.Account // of the pods that it starts

	*httptest.Server
	t        *testing.T
	tokenDir string

	mu      sync.Mutex
	token   string
	version int
	objects map[string]map[string]any
	events  map[string]event
	posts   int
	fault   http.HandlerFunc // answers in the server's place
	stirred chan struct{}    // closed and replaced at every change
}

func newAPIServer(t *testing.T) *apiServer {
	a := &apiServer{
		t: t, tokenDir: t.TempDir(), stirred: make(chan struct{}),
		objects: map[string]map[string]any{}, events: map[string]event{},
	}
	a.Server = httptest.NewUnstartedServer(a)
	a.EnableHTTP2 = true
	a.StartTLS()
	t.Cleanup(a.Close)
	a.writeFile("ca.crt", string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: a.Certificate().Raw})))
	a.rotateToken("first")
	return a
}

func (a *apiServer) writeFile(name, content string) {
	if err := os.WriteFile(filepath.Join(a.tokenDir, name), []byte(content), 0o600); err != nil {
		a.t.Fatal(err)
	}
}

func (a *apiServer) change(edit func()) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.version++
	edit()
	close(a.stirred)
	a.stirred = make(chan struct{})
}

func (a *apiServer) rotateToken(token string) {
	a.writeFile("token", token+"\n")
	a.change(func() { a.token = token })
}

func (a *apiServer) fail(fault http.HandlerFunc) { a.change(func() { a.fault = fault }) }

func (a *apiServer) remove(name string) { a.change(func() { delete(a.objects, name) }) }

// put takes keys and values in turn. A key that ends in ".gz" goes under binaryData.
func (a *apiServer) put(name string, pairs ...string) {
	data, binary := map[string]string{}, map[string][]byte{}
	for ; len(pairs) > 0; pairs = pairs[2:] {
		if strings.HasSuffix(pairs[0], ".gz") {
			binary[pairs[0]] = []byte(pairs[1])
		} else {
			data[pairs[0]] = pairs[1]
		}
	}
	a.change(func() {
		a.objects[name] = map[string]any{"metadata": metadata{name, "ns", "uid-" + name, strconv.Itoa(a.version)}, "data": data, "binaryData": binary}
	})
}

func (a *apiServer) warnings() (events map[string]event, posts int) {
	a.mu.Lock()
	defer a.mu.Unlock()
	return maps.Clone(a.events), a.posts
}

func (a *apiServer) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	name := strings.TrimPrefix(r.URL.Query().Get("fieldSelector"), "metadata.name=")
	for streaming := false; ; streaming = true {
		a.mu.Lock()
		object, token, fault, stirred := a.objects[name], a.token, a.fault, a.stirred
		a.mu.Unlock()
		var reply any
		switch authorized := r.Header.Get("Authorization") == "Bearer "+token; {
		case streaming && (fault != nil || !authorized):
			panic(http.ErrAbortHandler)
		case fault != nil:
			fault(w, r)
			return
		case !authorized:
			w.WriteHeader(http.StatusUnauthorized)
			return
		case r.Method == http.MethodPost:
			w.WriteHeader(a.record(r))
			return
		case r.URL.Query().Has("watch") && object == nil:
			reply = map[string]any{"type": "DELETED"}
		case r.URL.Query().Has("watch"):
			reply = map[string]any{"type": "MODIFIED", "object": object}
		case object != nil:
			reply = map[string]any{"items": []any{object}}
		}
		if json.NewEncoder(w).Encode(reply) != nil || !r.URL.Query().Has("watch") {
			return
		}
		w.(http.Flusher).Flush()
		select {
		case <-stirred:
		case <-r.Context().Done():
			return
		}
	}
}

func (a *apiServer) record(r *http.Request) int {
	var posted event
	if json.NewDecoder(r.Body).Decode(&posted) != nil {
		return http.StatusBadRequest
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	a.posts++
	if _, exists := a.events[posted.Metadata.Name]; exists {
		return http.StatusConflict
	}
	a.events[posted.Metadata.Name] = posted
	return http.StatusCreated
}

func (a *apiServer) config(names ...string) Config {
	// No packet goes to this address: only Dial knows the way.
	config := Config{Server: "127.0.0.1:1", Memory: a.memory, TokenDir: a.tokenDir, Dial: func(ctx context.Context, network, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, network, a.Listener.Addr().String())
	}}
	for _, name := range names {
		config.ConfigMaps = append(config.ConfigMaps, Name{"ns", name})
	}
	return config
}

// pod is a Source under a running Reloader.
type pod struct {
	t       *testing.T
	logs    *observer.ObservedLogs
	metrics *prometheus.Registry
	stop    func()

	mu    sync.Mutex
	rules *overlay.Revision
}

func (a *apiServer) startPod(stateDir string, names ...string) *pod {
	core, logs := observer.New(zap.InfoLevel)
	p := &pod{t: a.t, logs: logs, metrics: prometheus.NewRegistry()}
	source, err := New(a.config(names...), zap.New(core), p.metrics)
	if err != nil {
		a.t.Fatal(err)
	}
	apply := func(_ context.Context, revision overlay.Revision) error {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.rules = &revision
		return nil
	}
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() {
		reloader, first, err := overlay.Open(ctx, overlay.Config{Source: source, StateDir: stateDir, Wait: true}, zap.New(core), p.metrics)
		if err == nil && apply(ctx, first) == nil {
			reloader.Run(ctx, apply)
		}
	})
	p.stop = func() {
		cancel()
		running.Wait()
	}
	a.t.Cleanup(p.stop)
	return p
}

func (p *pod) await(what string, holds func() bool) {
	p.t.Helper()
	for deadline := time.Now().Add(30 * time.Second); !holds(); time.Sleep(2 * time.Millisecond) {
		if time.Now().After(deadline) {
			p.t.Fatalf("never: %s\n%v", what, p.logs.All())
		}
	}
}

// denied lists the first address of each denied range, or says that there are no rules.
func (p *pod) denied() string {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.rules == nil {
		return "no rules"
	}
	var firsts []string
	for addresses := range p.rules.Overlay.Deny.Ranges() {
		firsts = append(firsts, addresses.From().String())
	}
	return strings.Join(firsts, " ")
}

func (p *pod) awaitDenied(want string) {
	p.t.Helper()
	p.await("denies "+want, func() bool { return p.denied() == want })
}

func (p *pod) logged(text string) int {
	return p.logs.Filter(func(entry observer.LoggedEntry) bool {
		return strings.Contains(fmt.Sprint(entry.Message, entry.ContextMap()), text)
	}).Len()
}

func (p *pod) awaitLog(text string) {
	p.t.Helper()
	p.await("logs "+text, func() bool { return p.logged(text) > 0 })
}

func (p *pod) awaitWatched(want float64) {
	p.t.Helper()
	p.await(fmt.Sprint(want, " watched"), func() bool {
		families, _ := p.metrics.Gather()
		var sum float64
		for _, family := range families {
			if family.GetName() == "egress_overlay_configmap_watched" {
				for _, metric := range family.GetMetric() {
					sum += metric.GetGauge().GetValue()
				}
			}
		}
		return sum == want
	})
}
