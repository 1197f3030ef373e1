package events

import (
	"fmt"
	"net/netip"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/goleak"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"fastlet-egress/internal/budget"
	"fastlet-egress/internal/policy"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

var web = netip.MustParseAddr("203.0.113.10")

func newStream(t testing.TB, cfg Config) (*Stream, *observer.ObservedLogs) {
	t.Helper()
	core, logs := observer.New(zap.InfoLevel)
	s, err := New(cfg, prometheus.NewRegistry(), zap.New(core))
	if err != nil {
		t.Fatal(err)
	}
	return s, logs
}

func resolved(uid string, name policy.Name) Event {
	return Event{Time: time.Now(), Kind: Lookup, Subject: uid, Allowed: true, Rule: "default", Name: name, Type: "A", Addrs: []netip.Addr{web}}
}

func denied(uid string, name policy.Name) Event {
	return Event{Time: time.Now(), Kind: Lookup, Subject: uid, Rule: "default", Name: name, Type: "A"}
}

func numbered(i int) policy.Name { return policy.Name(fmt.Sprintf("n%d.test", i)) }

func names(page Page) (list []policy.Name) {
	for _, e := range page.Events {
		list = append(list, e.Name)
	}
	return list
}

func same[T any](t *testing.T, got, want T) {
	t.Helper()
	if diff := cmp.Diff(want, got, cmp.Comparer(func(a, b netip.Addr) bool { return a == b })); diff != "" {
		t.Errorf("(-want +got)\n%s", diff)
	}
}

// roster is a Subjects in which nameless connections need a rule.
type roster struct {
	gone sync.Map
	name string // of every sandbox
}

func (r *roster) Exists(uid string) bool {
	_, gone := r.gone.Load(uid)
	return !gone
}

func (r *roster) Identity(string) Identity { return Identity{Name: r.name} }

func (*roster) NameOf(string, netip.Addr) policy.Name { return "" }

func (*roster) AuditFlow(string, Target) string { return "" }

func (*roster) AddrOf(string) netip.Addr { return netip.Addr{} }

func (*roster) UIDAt(netip.Addr) string { return "" }

func (*roster) NeedsAddressRule(e Event) bool { return e.Name == "" }

func TestQueriesSelectAndResume(t *testing.T) {
	s, _ := newStream(t, Config{})
	s.Record(resolved("a", "1.test"))
	s.Record(denied("b", "2.test"))
	s.Record(denied("", "3.test"))
	s.Record(resolved("a", "4.test"))
	all := s.Read(Query{})
	same(t, names(all), []policy.Name{"1.test", "2.test", "3.test", "4.test"})
	same(t, names(s.Read(Query{Denied: true})), []policy.Name{"2.test", "3.test"})
	same(t, names(s.Read(Query{Subject: "a", Tail: 1})), []policy.Name{"4.test"})
	same(t, names(s.Read(Query{Subject: "c"})), nil)

	s.Record(denied("a", "5.test"))
	same(t, names(s.Read(Query{After: all.Cursor})), []policy.Name{"5.test"})
	same(t, len(s.Read(Query{After: all.Cursor + 1000}).Events), 5) // a cursor of another process
	same(t, s.Counters("a"), Counters{Lookups: 3, DeniedLookups: 1})
}

func TestAFloodHidesNobodyElse(t *testing.T) {
	s, _ := newStream(t, Config{})
	s.Record(denied("quiet", "quiet.test"))
	s.Record(denied("loud", "own.test"))
	const flood = 3*maxEvents + 5
	for i := range flood {
		s.Record(resolved("loud", numbered(i)))
		s.Record(denied("", "stray.test"))
	}
	want := []policy.Name{"own.test"}
	for i := flood - maxEvents; i < flood; i++ {
		want = append(want, numbered(i))
	}
	same(t, names(s.Read(Query{Subject: "loud"})), want)
	page := s.Read(Query{Tail: 3})
	same(t, names(page)[0], "quiet.test")
	same(t, page.Missed, []string{"", "loud"})
}

func TestManyFloodsLeaveRoomForALatecomer(t *testing.T) {
	s, _ := newStream(t, Config{})
	for loud := range 2 * sharedEvents / maxEvents {
		for i := range maxEvents {
			s.Record(resolved(fmt.Sprint(loud), numbered(i)))
		}
	}
	for i := range guaranteedEvents / 2 {
		s.Record(resolved("late", numbered(i)))
	}
	same(t, len(s.Read(Query{Subject: "late"}).Events), guaranteedEvents/2)
	same(t, len(s.Usage("late").Names), guaranteedEvents/2)
	if page := s.Read(Query{}); len(page.Events) > pageEvents || page.Events[0].Subject != "0" {
		t.Errorf("a page of %d events starts with subject %s", len(page.Events), page.Events[0].Subject)
	}
}

func TestAReaderMissesNothingWithoutBeingTold(t *testing.T) {
	s, _ := newStream(t, Config{})
	const writers, each = 4, maxEvents
	var writing sync.WaitGroup
	for w := range writers {
		writing.Go(func() {
			for i := range each {
				s.Record(denied(fmt.Sprint(w), numbered(i)))
				runtime.Gosched()
			}
		})
	}
	var done atomic.Bool
	go func() { writing.Wait(); done.Store(true) }()
	seen, page := map[string]int{}, Page{}
	for last := false; !last; {
		last = done.Load()
		page = s.Read(Query{After: page.Cursor})
		for _, e := range page.Events {
			if e.Name != numbered(seen[e.Subject]) || len(page.Missed) > 0 {
				t.Fatalf("subject %s: got %s after %d events; missed %q", e.Subject, e.Name, seen[e.Subject], page.Missed)
			}
			seen[e.Subject]++
		}
	}
	same(t, seen, map[string]int{"0": each, "1": each, "2": each, "3": each})
}

func TestHistoryOutlastsItsSubjectForAWhile(t *testing.T) {
	subjects, memory := &roster{}, budget.New(256*budget.MiB, nil).Account(budget.Events)
	s, _ := newStream(t, Config{Subjects: subjects, Memory: memory})
	idle := memory.Held()
	for i := range 100 {
		s.Record(resolved("a", numbered(i)))
	}
	subjects.gone.Store("a", true)
	s.Depart("a")
	s.AddTraffic("a", Target{Addr: web}, Traffic{Flows: 1})
	s.expireHistories(time.Now().Add(KeptAfterDeparture - time.Minute))
	same(t, len(s.Usage("a").Names), 100)
	same(t, s.Totals("a"), Traffic{Flows: 1})
	same(t, len(s.Departures()), 1)

	s.expireHistories(time.Now().Add(KeptAfterDeparture + time.Minute))
	same(t, memory.Held(), idle)
	same(t, s.Departures(), nil)

	s.Record(resolved("a", "late.test"))
	s.Dialled("a", Dial{Addr: web})
	subjects.gone.Delete("a")
	same(t, s.Usage("a"), Usage{})
	same(t, s.Counters("a"), Counters{})
	same(t, names(s.Read(Query{Subject: "a"})), nil)
}

func TestUsageHoldsWhatLedSomewhere(t *testing.T) {
	s, _ := newStream(t, Config{Subjects: &roster{}})
	lookup := func(name policy.Name, kind string, search bool, addrs ...netip.Addr) {
		s.Record(Event{Kind: Lookup, Subject: "a", Allowed: true, Name: name, Type: kind, SearchList: search, Addrs: addrs})
	}
	lookup("a.test", "A", false, web)
	lookup("a.test.cluster.local", "A", true)
	lookup("db.cluster.local", "A", true, web)
	lookup("missing.test", "A", false)
	s.Record(Event{Kind: Lookup, Subject: "a", Allowed: true, Name: "_db._tcp.test", Type: "SRV", Records: 1})
	lookup("_missing._tcp.test", "SRV", false)
	s.Record(denied("a", "denied.test"))
	connection := Event{Kind: Connection, Subject: "a", Allowed: true, Destination: netip.AddrPortFrom(web, 22)}
	s.Record(connection)
	connection.Name, connection.Destination = "sni.test", netip.AddrPortFrom(web, 443)
	s.Record(connection)
	connection.Name, connection.Error = "", "refused"
	s.Record(connection)

	used := s.Usage("a")
	slices.Sort(used.Names)
	same(t, used, Usage{Names: []policy.Name{"_db._tcp.test", "a.test", "db.cluster.local", "sni.test"}, Dials: []Dial{{web, 22}}})
}

func TestUsageIsBounded(t *testing.T) {
	s, _ := newStream(t, Config{})
	for i := range MaxUses {
		s.Record(resolved("a", numbered(i)))
	}
	s.Record(resolved("a", numbered(0)))
	same(t, s.Usage("a").Overflowed, false)
	s.Dialled("a", Dial{Addr: web})
	used := s.Usage("a")
	same(t, used.Overflowed && len(used.Names) == MaxUses && len(used.Dials) == 0, true)
}

func TestASubjectHasAHistoryWhenMemoryHasRunOut(t *testing.T) {
	memory := budget.New(256*budget.MiB, nil).Account(budget.Events)
	s, logs := newStream(t, Config{Memory: memory})
	memory.Force(budget.Cost{Heap: memory.Left()})
	for i := range 100 {
		s.Record(resolved("a", numbered(i)))
	}
	drain(s)
	used := s.Usage("a")
	same(t, used.Overflowed && len(used.Names) >= 32, true)
	same(t, len(s.Read(Query{Subject: "a"}).Events), ownEvents)
	same(t, logs.Len() >= 100, true)
}

func TestLargeEventsStayWithinWhatIsCharged(t *testing.T) {
	memory := budget.New(256*budget.MiB, nil).Account(budget.Events)
	before := heapBytes()
	s, _ := newStream(t, Config{Memory: memory})
	for subject := range 30 {
		for i := range 2 * maxEvents {
			event := resolved(fmt.Sprint(subject), policy.Name(strings.Repeat(`\255`, 240))+numbered(i))
			s.Record(event)
			event.Error = strings.Repeat("x", 2000)
			s.Record(event)
		}
	}
	if grown := heapBytes() - before; grown > memory.Held() || memory.Left() == 0 {
		t.Errorf("the heap grew by %v, and %v are charged", grown, memory.Held())
	}
	page := s.Read(Query{Subject: "0"})
	same(t, page.Missed, []string{"0"})
	same(t, strings.HasSuffix(string(page.Events[len(page.Events)-1].Name), string(numbered(2*maxEvents-1))), true)
}

func heapBytes() budget.Bytes {
	var stats runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return budget.Bytes(stats.HeapAlloc)
}

func TestIncidentalLookupsAreNoDenials(t *testing.T) {
	s, _ := newStream(t, Config{})
	try, service := denied("a", "a.test.cluster.local"), denied("a", "db.cluster.local")
	try.SearchList, try.Incidental, service.SearchList = true, true, true
	s.Record(try)
	s.Record(service)
	same(t, names(s.Read(Query{})), []policy.Name{try.Name, service.Name})
	same(t, names(s.Read(Query{Denied: true})), []policy.Name{service.Name})
	same(t, s.Counters("a"), Counters{Lookups: 2, DeniedLookups: 1})
}

func TestAHugeAnswerIsNotKept(t *testing.T) {
	s, _ := newStream(t, Config{})
	event := resolved("a", "a.test")
	event.Addrs = slices.Repeat(event.Addrs, 4000)
	s.Record(event)
	kept := s.Read(Query{}).Events[0]
	same(t, []int{cap(kept.Addrs), kept.MoreAddrs}, []int{keptAddrs, 4000 - keptAddrs})
}

func TestRecordDoesNotAllocate(t *testing.T) {
	s, _ := newStream(t, Config{Webhook: "http://hook.test", Dial: neverDial, Subjects: &roster{}})
	for _, event := range []Event{resolved("a", "a.test"), denied("a", "b.test"), denied("", "c.test")} {
		for range maxEvents {
			s.Record(event)
		}
		same(t, testing.AllocsPerRun(100, func() { s.Record(event) }), 0)
	}
}

func TestARequestIsKeptWithoutItsQuery(t *testing.T) {
	s, logs := newStream(t, Config{})
	event := Event{Time: time.Now(), Kind: Request, Subject: "a", Allowed: true, Name: "a.test", Method: "GET", Path: "/v1?token=x", Status: 200, Bindings: []string{"api"}}
	s.Record(event)
	event.Path = strings.Repeat("/x", 10000)
	s.Record(event)
	drain(s)
	f := logs.All()[0].ContextMap()
	same(t, fmt.Sprintf("%v %v %v %v %v", f["kind"], f["method"], f["path"], f["status"], f["bindings"]), "request GET /v1 200 [api]")
	kept := s.Read(Query{}).Events
	same(t, []string{kept[0].Path, kept[1].Path}, []string{"/v1", event.Path[:keptPathBytes] + "..."})
	same(t, s.Usage("a").Names, []policy.Name{"a.test"})
}

func BenchmarkRecord(b *testing.B) {
	for name, eventOf := range map[string]func(int32) Event{
		"own subjects":   func(n int32) Event { return resolved(fmt.Sprint("subject-", n), "files.pythonhosted.org") },
		"one subject":    func(int32) Event { return resolved("subject", "files.pythonhosted.org") },
		"denied":         func(int32) Event { return denied("subject", "files.pythonhosted.org") },
		"unknown source": func(int32) Event { return denied("", "files.pythonhosted.org") },
	} {
		b.Run(name, func(b *testing.B) {
			s, _ := newStream(b, Config{Webhook: "http://hook.test", Dial: neverDial})
			var goroutines atomic.Int32
			b.ReportAllocs()
			b.RunParallel(func(pb *testing.PB) {
				for event := eventOf(goroutines.Add(1)); pb.Next(); {
					s.Record(event)
				}
			})
		})
	}
}

// BenchmarkMemory fills every ring and history of 2,500 subjects.
func BenchmarkMemory(b *testing.B) {
	for b.Loop() {
		before := heapBytes()
		s, _ := newStream(b, Config{})
		for subject := range 2500 {
			for i := range 64 {
				s.Record(resolved(fmt.Sprint(subject), "www.some-service."+numbered(i)))
				s.Record(denied(fmt.Sprint(subject), "www.some-service."+numbered(i)))
			}
		}
		b.ReportMetric(float64(heapBytes()-before)/float64(budget.MiB), "MiB")
		runtime.KeepAlive(s)
	}
}
