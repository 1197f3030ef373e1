package commands

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/spf13/cobra"

	"fastlet-egress/subjects/api"
)

func wantEqual[T comparable](t *testing.T, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("got:\n%v\nwant:\n%v", got, want)
	}
}

func TestKubectlGetsTheUsersFlags(t *testing.T) {
	c := newCluster(t)
	c.add("one", replies{"GET subjects": `{"subjects":[{"uid":"a"}]}`})
	c.egress("subjects", "-l", "zone=b", "-n", "ns", "--context", "prod", "--kubeconfig", "/my config", "-c", "wall").want(0, "POD UID", "one a")
	wantEqual(t, c.calls(), `get pods --kubeconfig /my config --context prod -n ns -o json -l fast-sandbox.io/pool=p,zone=b
exec one --kubeconfig /my config --context prod -n ns -c wall -- egress request GET /_egress/v1/subjects
`)
	egress(t, "subjects", "--pod", "one", "-A").want(0, "ns/one a")
	wantEqual(t, c.calls(), `get pods -o json --all-namespaces --field-selector metadata.name=one
exec one -n ns -c egress -- egress request GET /_egress/v1/subjects
`)
}

func TestBadFlagsReachNoPod(t *testing.T) {
	c := newCluster(t)
	for args, message := range map[string]string{
		"quarantine a --pool=":                "not the name of a pool",
		"quarantine a --pool a,b":             "not the name of a pool",
		"quarantine a --selector=":            "every pod",
		"quarantine a --pod=":                 "--pod is empty",
		"quarantine a --context prod":         "--context needs --pool",
		"subjects --pool p --token secret":    "asked with its own",
		"subjects --pool p --parallel 0":      "--parallel",
		"subjects --pool p --pod-timeout 0s":  "--pod-timeout",
		"flows --pool p --since yesterday":    "--since",
		"flows --pool p --since=-5m":          "--since",
		"events --pool p --to 10.0.0.0/33":    "--to",
		"events --pool p --subject= --follow": "--subject is empty",
	} {
		egress(t, strings.Fields(args)...).want(2, message)
	}
	wantEqual(t, c.calls(), "")

	c.egress("status").want(2, "no running pod has the labels fast-sandbox.io/pool=p", "-n opensandbox-dataplane")
	c.write("kubectl", "#!/bin/sh\nprintf 'pods is forbidden\\033[2J\\n' >&2; exit 1")
	c.egress("status").want(2, `kubectl: pods is forbidden\x1b[2J`)
	t.Setenv("PATH", t.TempDir())
	c.egress("status").want(2, "need kubectl")
}

func TestPodsThatFailDoNotHideTheRest(t *testing.T) {
	c := newCluster(t)
	c.add("good", replies{"GET subjects": `{"subjects":[{"uid":"a","name":"x\u001b[2J","traffic":{"flows":2,"sent":3145728}}]}`})
	c.addScript("crashed", `printf 'error: container not found\033]0;x\007\n' >&2; exit 1`)
	c.addScript("chatty", `printf 'hello\033[2J'`)
	c.addScript("cut", `printf 'HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\n{"subjects":['`)
	c.addScript("daemonless", `printf 'HTTP/1.1 503 x\r\n\r\nconnection refused'`)
	c.phases["evicted"] = "Failed"
	c.publish()

	r := c.egress("subjects").want(2, `good a x\x1b[2J`, "2 3.0 MiB 0 B", "!\x1b", "!\r", "!Asked",
		`pod crashed: egress does not answer: error: container not found\x1b]0;x\a`, "pod chatty:", "pod cut: reading the reply",
		"pod daemonless: egress does not answer: connection refused", "pod evicted was not asked, because it is Failed", "4 pods did not answer")
	if strings.Contains(r.stdout, "crashed") {
		t.Errorf("an error is in the result: %s", r.stdout)
	}
	c.egress("subjects", "--json").want(2, `"subjects": [ { "pod": "good", "uid": "a"`)
	c.remove("good")
	c.egress("subjects").want(2, "none of the 4 pods answered", "pod crashed")
}

func TestEachPodHasItsOwnTimeout(t *testing.T) {
	c := newCluster(t)
	c.addScript("stuck", "exec sleep 600")
	transport := &podTransport{kubectl: &kubectl{container: "egress"}}
	transport.pod.Metadata.Name = "stuck"
	d := &daemon{pod: "stuck", host: "pod", timeout: 50 * time.Millisecond, transport: transport}
	_, err := call[struct{}](t.Context(), d, http.MethodPut, "subjects/a/quarantine", nil)
	wantEqual(t, fmt.Sprint(err), "pod stuck: egress does not answer: no reply within 50ms; check whether the change was made")
	d.keepOpen()
	_, err = call[struct{}](t.Context(), d, http.MethodGet, "events", nil)
	wantEqual(t, fmt.Sprint(err), "pod stuck: egress does not answer: no reply within 50ms")
}

func TestPodsAreAskedSideBySideWithinTheLimit(t *testing.T) {
	const parallel = 3
	c := newCluster(t)
	var mu sync.Mutex
	var asking, most int
	full := make(chan struct{})
	markFull := sync.OnceFunc(func() { close(full) })
	for i := range 2 * parallel {
		c.add(fmt.Sprint("pod-", i), http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			mu.Lock()
			asking++
			if most = max(most, asking); most == parallel {
				markFull()
			}
			mu.Unlock()
			select {
			case <-full:
			case <-r.Context().Done():
			}
			mu.Lock()
			asking--
			mu.Unlock()
			fmt.Fprint(w, "{}")
		}))
	}
	c.egress("subjects", "--parallel", fmt.Sprint(parallel)).want(0, "No sandbox is bound.")
	wantEqual(t, most, parallel)
}

func TestProgressIsErased(t *testing.T) {
	var terminal strings.Builder
	p := &progress{to: &terminal, total: 2}
	p.advance()
	p.erase()
	wantEqual(t, terminal.String(), eraseLine+"Asked 1 of 2 pods"+eraseLine)
}

func TestABodyAndHeadersTravel(t *testing.T) {
	c := newCluster(t)
	c.add("one", http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		w.Header().Set("ETag", "8")
		w.WriteHeader(http.StatusCreated)
		fmt.Fprintf(w, `"%s %s %s %s %d"`, r.Method, r.RequestURI, r.Header.Get("If-Match"), r.Header.Get(api.TokenHeader), len(body))
	}))
	cmd := &cobra.Command{}
	ds := withDaemons(cmd)
	cmd.SetArgs([]string{"--pool", "p"})
	cmd.RunE = withOutput(func(out *output, _ []string) error {
		d, uid, err := ds.find(out, "a b/..")
		if err != nil {
			return err
		}
		got, header, err := send[string](t.Context(), d, request{
			method: http.MethodPut, path: "/policy/" + escapeSegment(uid), header: http.Header{"If-Match": {"7"}}, body: make([]byte, 1<<20),
		})
		wantEqual(t, got+" "+header.Get("ETag"), "PUT /policy/a%20b%2F%2E%2E 7 token-of-one 1048576 8")
		return err
	})
	if err := cmd.ExecuteContext(t.Context()); err != nil {
		t.Fatal(err)
	}
}

func TestFindingASandbox(t *testing.T) {
	const left = `"left":"2026-03-04T05:0%d:00Z"`
	c := newCluster(t)
	c.add("one", replies{
		"GET find?subject=a":            `{"uid":"a"}`,
		"GET find?subject=twice":        `{"uid":"twice"}`,
		"GET find?subject=moved":        `{"uid":"moved",` + fmt.Sprintf(left, 1) + `}`,
		"GET find?subject=job":          `{"uid":"run-2",` + fmt.Sprintf(left, 2) + `}`,
		"GET find?subject=172.30.0.4":   `{"uid":"a"}`,
		"GET find?subject=pod":          `{"uid":"pod"}`,
		"GET find?subject=172.30.0.5":   `{"uid":"a"}`,
		"GET find?subject=web":          `{"uid":"a"}`,
		"GET find?subject=mvoed":        `{"similar":["moved"]}`,
		"PUT subjects/a/quarantine":     `{"uid":"a","state":"quarantined"}`,
		"PUT subjects/twice/quarantine": `{"uid":"twice","state":"quarantined"}`,
		"GET flows?subject=moved":       `{"flows":[{"subject":"moved","sent":1}]}`,
		"GET flows?subject=run-2":       `{"flows":[{"subject":"run-2"}]}`,
	})
	c.add("two", replies{
		"GET find?subject=a":                        `{"uid":"named-a"}`,
		"GET find?subject=twice":                    `{"uid":"twice"}`,
		"GET find?subject=moved":                    `{"uid":"moved"}`,
		"GET find?subject=job":                      `{"uid":"run-1",` + fmt.Sprintf(left, 1) + `}`,
		"GET find?subject=172.30.0.4":               `{"uid":"twice"}`,
		"GET find?subject=pod":                      `{"uid":"pod"}`,
		"GET subjects/moved":                        `{"uid":"moved"}`,
		"PUT subjects/twice/quarantine":             `{"uid":"twice","state":"quarantined"}`,
		"PUT subjects/moved/quarantine?dryRun=true": `{"uid":"moved","state":"active"}`,
		"DELETE subjects/waiting/quarantine":        `{"uid":"waiting","state":"absent"}`,
		"GET flows?subject=moved":                   `{"flows":[{"subject":"moved","sent":2}]}`,
	})
	c.egress("quarantine", "a").want(0, "a on one is quarantined", "!two")
	c.egress("quarantine", "twice").want(0, "twice on one is quarantined", "twice on two is quarantined")
	c.egress("quarantine", "moved", "--dry-run").want(0, "moved on two is active; this dry run has changed nothing", "!one")
	c.egress("release", "waiting").want(0, "waiting on two is absent")
	c.egress("subjects", "moved").want(0, "Pod two")
	c.egress("subjects", "twice").want(2, "choose one with --pod: twice on one, twice on two")
	c.egress("flows", "--subject", "job").want(0, "one run-2")
	merged := c.egress("flows", "--subject", "moved", "--json").want(0).stdout
	wantEqual(t, fmt.Sprint(decodeLines(t, merged, "pod", "sent")), "[two 2 one 1]")

	c.calls()
	c.egress("quarantine", "172.30.0.4").want(2, "several sandboxes", "a on one, twice on two")
	c.egress("quarantine", "pod").want(2, "several sandboxes")
	if calls := c.calls(); strings.Contains(calls, "PUT") {
		t.Errorf("a sandbox was quarantined on a guess:\n%s", calls)
	}
	c.egress("quarantine", "mvoed").want(2, `"mvoed" on 2 pods; did you mean moved?`)
	c.addScript("three", "exit 1")
	c.egress("quarantine", "a").want(2, "a on one is quarantined", "pod three")
	c.egress("quarantine", "172.30.0.5").want(2, "may also be on a pod that did not answer", "!is quarantined")
	c.egress("quarantine", "job").want(2, "may also be on a pod that did not answer", "!is quarantined")

	// Two sandboxes on one pod share a name. That makes the name ambiguous, and cannot shield a UID.
	c.add("three", http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		http.Error(w, "it stands for 2 subjects", http.StatusConflict)
	}))
	c.egress("quarantine", "web").want(2, "pod three: it stands for 2 subjects", "!is quarantined")
	c.egress("quarantine", "a").want(0, "a on one is quarantined")
}

func TestStatusOfAPool(t *testing.T) {
	c := newCluster(t)
	const current = `{"version":"2","digest":"aaaaaaaaaaaaaaaa","configsDigest":"cc","problems":[]}`
	c.add("one", replies{"GET status": current})
	c.add("two", replies{"GET status": current})
	c.egress("status").want(0, "one ok 2 aaaaaaaaaaaa cc", "ok: revision aaaaaaaaaaaa is in force on 2 pods")

	c.add("three", replies{"GET status": `{"version":"2","digest":"aaaaaaaaaaaaaaaa","configsDigest":"cc","auditDigest":"dd","problems":[]}`})
	c.egress("status").want(1, "aaaaaaaaaaaa cc - off 2 one, two aaaaaaaaaaaa cc dd off 1 three", "2 different revisions")

	c.add("three", replies{"GET status": `{"digest":"bb","reloadError":"bad","problems":["not in force: bad"]}`})
	c.addScript("four", "echo 'error: no such container' >&2; exit 1")
	c.egress("status").want(1, "four failed", "three error", "error: three: not in force: bad", "error: four: egress does not answer: error: no such container")
	c.egress("status", "--json").want(1, `{ "pod": "four", "error": "egress does not`, `"reloadError": "bad"`, `"pods": [ "one", "two" ]`)
}

// olderEgress prints what the commands of the first release print.
const olderEgress = `case "$*" in
request*) echo 'egress: unknown command "request" for "egress"' >&2; echo 'command terminated with exit code 2' >&2; exit 2;;
'subjects --json') echo '{"subjects": [{"uid": "old"}]}';;
'subjects --json -- old') printf '{"uid": "old", "policy": {\n  "egress": null\n}}';;
'quarantine --json -- old') echo '{"uid": "old", "state": "quarantined"}';;
'explain --json --protocol=tcp -- old a.test') echo '{"host": "a.test", "allowed": false, "rule": "default"}'; exit 1;;
events*) echo '{"sequence":1,"time":"2026-03-04T05:06:02Z","kind":"lookup","subject":"old","name":"a.test"}'
	echo '{"sequence":2,"time":"2026-03-04T05:06:03Z","kind":"lookup","subject":"old","name":"b.test"}';;
*) echo 'egress: there is no subject with the UID, name or address "x"' >&2; exit 2;;
esac`

func TestAPoolInARollingUpgrade(t *testing.T) {
	c := newCluster(t)
	c.addScript("older", olderEgress)
	c.add("newer", replies{
		"GET subjects":         `{"subjects":[{"uid":"new"}]}`,
		"GET find?subject=new": `{"uid":"new"}`,
		"GET subjects/new":     `{"uid":"new"}`,
		"GET flows":            `{"flows":[{"subject":"new"}],"missing":[{"subject":"new","flows":3,"sent":2048}]}`,
		"GET events?denied=false&tail=50&to=a.test": `{"events":[{"time":"2026-03-04T05:06:01Z","name":"a.test"},{"time":"2026-03-04T05:06:04Z","name":"a.test"}]}`,
	})
	c.egress("subjects").want(0, "newer new", "older old")
	c.egress("subjects", "old").want(0, "Pod older", `Policy {"egress":null}`)
	c.egress("explain", "old", "a.test").want(1, "denied: a.test")
	c.egress("subjects", "new").want(0, "Pod newer")
	c.egress("quarantine", "old").want(0, "old on older is quarantined")
	merged := c.egress("events", "--to", "a.test", "--json").want(0).stdout
	wantEqual(t, fmt.Sprint(decodeLines(t, merged, "pod", "name")), "[newer a.test older a.test newer a.test]")
	c.egress("flows").want(2, "newer new", "missing are 3 flows, 2.0 KiB sent", "pod older: its egress is an older version")

	c.calls()
	c.egress("quarantine", "old", "--dry-run").want(2, "older version")
	if calls := c.calls(); strings.Contains(calls, "egress quarantine") {
		t.Errorf("a dry run was applied:\n%s", calls)
	}
}

// eventSource is a daemon whose lookups are numbered from 1 to the value of the counter.
func eventSource(name string, latest *atomic.Int64) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		var after int64
		var lookups []string
		_, _ = fmt.Sscan(r.FormValue("after"), &after) // zero if there is none
		last := latest.Load()
		for n := after + 1; n <= last; n++ {
			lookups = append(lookups, fmt.Sprintf(`{"kind":"lookup","name":"%s-%d.test"}`, name, n))
		}
		fmt.Fprintf(w, `{"cursor":%d,"events":[%s]}`, last, strings.Join(lookups, ","))
	}
}

func TestFollowingAPool(t *testing.T) {
	defer func(period time.Duration) { relistPeriod = period }(relistPeriod)
	relistPeriod = 100 * time.Millisecond
	c := newCluster(t)
	var latest atomic.Int64
	latest.Store(1)
	c.add("one", eventSource("one", &latest))
	c.addScript("two", "echo 'not started' >&2; exit 1")
	c.addScript("older", olderEgress)
	following := start(t, "events", "-f", "--pool", "p")
	following.await("one-1.test", "b.test", "pod two: egress does not answer: not started")

	c.add("two", eventSource("two", &latest))
	c.add("three", eventSource("three", &latest))
	latest.Store(2)
	following.await("one-2.test", "pod two answers again", "two-1.test", "following the new pod three", "three-2.test")
	c.remove("three")
	following.await("pod three has gone")
	latest.Store(3)
	following.await("one-3.test", "two-3.test")

	wantEqual(t, following.stop(), nil)
	for _, once := range []string{"VERDICT", "one-1.test", "two-2.test", "b.test"} {
		wantEqual(t, strings.Count(following.said(), once), 1)
	}
	wantEqual(t, strings.Count(following.said(), "three-3.test"), 0)
	wantEqual(t, strings.Count(c.calls(), "exec one "), 2) // for its past, and for all that followed
}

func TestFollowingTakesABoundedNumberOfKubectls(t *testing.T) {
	c := newCluster(t)
	for i := range followedPods + 1 {
		c.phases[fmt.Sprint("pod-", i)] = "Running"
	}
	c.publish()
	c.egress("events", "-f").want(2, "--parallel 65")
}

func TestAnInterruptEndsEveryKubectl(t *testing.T) {
	c := newCluster(t)
	ctx, interrupt := context.WithCancel(t.Context())
	c.addScript("stuck", "exec sleep 600")
	c.add("slow", http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		interrupt()
		<-r.Context().Done()
	}))
	run(ctx, t, "", "subjects", "--pool", "p", "--pod-timeout", "1h").want(2, "interrupted")
}
