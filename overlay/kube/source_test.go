package kube

import (
	"bytes"
	"compress/gzip"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"unicode/utf8"

	"github.com/google/go-cmp/cmp"
	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"

	"fastlet-egress/internal/budget"
)

func gzipped(t *testing.T, text string) string {
	var packed bytes.Buffer
	writer := gzip.NewWriter(&packed)
	if _, err := io.WriteString(writer, text); err != nil || writer.Close() != nil {
		t.Fatal(err)
	}
	return packed.String()
}

func answer(code int, body string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		w.WriteHeader(code)
		fmt.Fprint(w, body)
	}
}

func TestConfigMapsMerge(t *testing.T) {
	t.Parallel()
	api, state := newAPIServer(t), t.TempDir()
	api.put("a", "deny.always", "10.1.0.0/16", "reachable.ports.cap", "443")
	api.put("b", "deny.always", "10.3.0.0/16", "deny.always.feed.gz", gzipped(t, "10.5.0.0/16\n"), "reachable.ports.cap", "\n")
	p := api.startPod(state, "a", "b")
	p.awaitDenied("10.1.0.0 10.3.0.0 10.5.0.0")
	for _, place := range []string{"a/deny.always", "b/deny.always", "b/deny.always.feed.gz"} {
		p.awaitLog("loaded 1 always-deny rule(s) from configmap/ns/" + place + "map[]")
	}
	p.awaitLog("loaded port floor from configmap/ns/a/reachable.ports.cap")

	api.put("b", "deny.always", "10.7.0.0/16", "reachable.ports.cap", "22")
	p.awaitLog("reachable.ports.cap@ns/b: an earlier ConfigMap has this key too")
	api.put("b", "deny.always", "10.9.0.0/16")
	p.awaitDenied("10.1.0.0 10.9.0.0")

	p.stop()
	api.fail(answer(http.StatusServiceUnavailable, ""))
	api.startPod(state, "a", "b").awaitDenied("10.1.0.0 10.9.0.0")
}

func TestDeletedConfigMapKeepsItsRules(t *testing.T) {
	t.Parallel()
	api := newAPIServer(t)
	api.put("a", "deny.always", "10.1.0.0/16")
	api.put("b", "deny.always.feed", "10.3.0.0/16")
	p := api.startPod("", "a", "b")
	p.awaitWatched(2)
	api.remove("b")
	p.awaitWatched(1)
	api.put("a", "deny.always", "10.5.0.0/16")
	p.awaitDenied("10.3.0.0 10.5.0.0")
	api.put("b")
	p.awaitDenied("10.5.0.0")
	p.awaitWatched(2)
	if got := p.logged("cannot follow"); got != 1 {
		t.Errorf("the deletion was logged %d times", got)
	}
}

func TestStartWaitsForEveryConfigMap(t *testing.T) {
	t.Parallel()
	api := newAPIServer(t)
	api.put("a", "deny.always", "10.1.0.0/16")
	api.fail(answer(http.StatusForbidden, `{"message":"no such role"}`))
	p := api.startPod(t.TempDir(), "a", "b")
	p.awaitLog("ConfigMap ns/a: the API server answered 403: no such role")
	api.fail(nil)
	p.awaitLog("ConfigMap ns/b: it does not exist")
	api.put("b", "allow.always", "10.0.0.0/33")
	p.awaitLog("allow.always:1")
	if got := p.denied(); got != "no rules" {
		t.Fatalf("started with %s", got)
	}
	api.put("b")
	p.awaitDenied("10.1.0.0")
	api.put("a", "deny.always", "10.3.0.0/16")
	p.awaitDenied("10.3.0.0")
	if events, posts := api.warnings(); len(events) != 1 || posts != 1 {
		t.Errorf("%d posts left %v", posts, events)
	}
}

func TestFaultsKeepTheRules(t *testing.T) {
	t.Parallel()
	var redirected atomic.Bool
	for says, fault := range map[string]http.HandlerFunc{
		"answered 502: Bad Gateway": answer(http.StatusBadGateway, "<html>"),
		"invalid character":         answer(http.StatusOK, "<html>"),
		"unexpected EOF":            answer(http.StatusOK, `{"items":[{"data":{"deny.always":"10.`),
		"larger than 16 MiB":        answer(http.StatusOK, `{"items":[{"data":{"deny.always":"`+strings.Repeat("#", maxObjectSize)),
		"answered 500: etcd is gone": func(w http.ResponseWriter, r *http.Request) {
			if r.URL.Query().Has("watch") {
				fmt.Fprint(w, `{"type":"ERROR","object":{"status":"Failure","code":500,"message":"etcd is gone"}}`)
			} else {
				fmt.Fprint(w, `{}`)
			}
		},
		"answered 307": func(w http.ResponseWriter, r *http.Request) {
			if r.URL.Path == "/elsewhere" {
				redirected.Store(true)
			}
			http.Redirect(w, r, "/elsewhere", http.StatusTemporaryRedirect)
		},
	} {
		t.Run(says, func(t *testing.T) {
			t.Parallel()
			api := newAPIServer(t)
			api.put("a", "deny.always", "10.1.0.0/16")
			source, err := New(api.config("a"), zap.NewNop(), prometheus.NewRegistry())
			if err != nil {
				t.Fatal(err)
			}
			p := api.startPod("", "a")
			p.awaitWatched(1)

			api.fail(fault)
			if err := source.listAndWatch(t.Context(), source.tracked[0], func() {}); err == nil || !strings.Contains(err.Error(), says) {
				t.Errorf("got %v", err)
			}
			p.awaitWatched(0)
			if got := p.denied(); got != "10.1.0.0" || redirected.Load() {
				t.Errorf("denies %q, redirected: %v", got, redirected.Load())
			}
			api.put("a", "deny.always", "10.3.0.0/16")
			api.fail(nil)
			p.awaitDenied("10.3.0.0")
			p.awaitWatched(1)
		})
	}
}

func TestRotatedTokenIsPickedUp(t *testing.T) {
	t.Parallel()
	api := newAPIServer(t)
	api.put("a", "deny.always", "10.1.0.0/16")
	p := api.startPod("", "a")
	p.awaitWatched(1)
	api.rotateToken("second")
	api.put("a", "deny.always", "10.3.0.0/16")
	p.awaitDenied("10.3.0.0")
}

func TestOneEventForEachRefusedEdit(t *testing.T) {
	t.Parallel()
	api := newAPIServer(t)
	api.put("a", "deny.always", "10.1.0.0/16")
	api.put("b")
	api.put("bystander")
	pods := []*pod{api.startPod("", "a", "b", "bystander"), api.startPod("", "a", "b", "bystander")}
	awaitPosts := func(want int) {
		t.Helper()
		pods[0].await(fmt.Sprint(want, " posts"), func() bool { _, posts := api.warnings(); return posts == want })
	}
	for _, p := range pods {
		p.awaitWatched(3)
	}

	api.put("b", "deny.always", "# ours\n10.0.0.0/33")
	awaitPosts(2)
	api.put("a", "deny.always", "10.3.0.0/16")
	awaitPosts(6)
	api.put("b", "allow.always", strings.Repeat("https://bücher.test/\n", 500))
	awaitPosts(8)
	api.put("b")
	for _, p := range pods {
		p.awaitDenied("10.3.0.0")
	}

	events, posts := api.warnings()
	var got []string
	for _, e := range events {
		if len(e.Message) > maxMessage || !utf8.ValidString(e.Message) || e.Type != "Warning" || e.InvolvedObject.UID != "uid-"+e.InvolvedObject.Name {
			t.Errorf("bad Event: %+v", e)
		}
		got = append(got, e.InvolvedObject.Name+": "+e.Message)
	}
	all := strings.Join(got, "\n")
	for _, want := range []string{
		`b: The last accepted rules stay in force: deny.always:2: "10.0.0.0/33"`,
		`a: The last accepted rules stay in force: in ns/b, deny.always:2: `,
		`b: The last accepted rules stay in force: allow.always:1: `,
	} {
		if !strings.Contains(all, want) || len(events) != 3 || posts != 8 {
			t.Errorf("want %q among 3 Events from 8 posts; %d posts left:\n%s", want, posts, all)
		}
	}
}

func TestBadCredentialsAreNamed(t *testing.T) {
	t.Parallel()
	for _, file := range []string{"token", "ca.crt"} {
		api := newAPIServer(t)
		path := filepath.Join(api.tokenDir, file)
		for _, spoil := range []func() error{func() error { return os.Truncate(path, 0) }, func() error { return os.Remove(path) }} {
			if err := spoil(); err != nil {
				t.Fatal(err)
			}
			if _, err := New(api.config("a"), zap.NewNop(), prometheus.NewRegistry()); err == nil || !strings.Contains(err.Error(), path) {
				t.Errorf("%s: got %v", file, err)
			}
		}
	}
}

func TestParseNames(t *testing.T) {
	t.Parallel()
	got, err := ParseNames(" ns/a, other-ns/feeds.v2 ,")
	if diff := cmp.Diff([]Name{{"ns", "a"}, {"other-ns", "feeds.v2"}}, got); err != nil || diff != "" {
		t.Errorf("%v\n%s", err, diff)
	}
	var many strings.Builder
	for i := range MaxConfigMaps + 1 {
		fmt.Fprintf(&many, "ns/n%d,", i)
	}
	for _, bad := range []string{
		"", ",", "a", "ns/", "/a", "ns/a/b", "NS/a", "ns/..", "ns/a?watch", "ns/a,ns/a", "ns/" + strings.Repeat("a", 254), many.String(),
	} {
		if names, err := ParseNames(bad); err == nil {
			t.Errorf("%q gave %v", bad, names)
		}
	}
}

func TestAConfigMapThatDoesNotFitIsRefusedUntilItDoes(t *testing.T) {
	t.Parallel()
	api := newAPIServer(t)
	api.memory = budget.New(budget.GiB, nil).Account(budget.Rules)
	others := budget.Cost{Heap: api.memory.Left() - budget.MiB}
	api.memory.Force(others)
	api.put("a", "deny.always", "10.1.0.0/16")
	p := api.startPod("", "a")
	p.awaitDenied("10.1.0.0")

	padding := strings.Repeat("# a comment\n", 50_000)
	api.put("a", "deny.always", padding+"10.2.0.0/16")
	p.await("the refusal", func() bool { return p.logs.FilterField(zap.String("result", "refused")).Len() > 0 })
	if got := p.denied(); got != "10.1.0.0" {
		t.Errorf("denies %q", got)
	}

	api.memory.Release(others)
	p.awaitDenied("10.2.0.0")
	p.stop()
	if held := api.memory.Held(); held < budget.Bytes(len(padding)) || held > budget.Bytes(len(padding))+budget.KiB {
		t.Errorf("%s are charged for a ConfigMap of %d bytes", held, len(padding))
	}
}
