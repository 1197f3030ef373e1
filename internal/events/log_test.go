package events

import (
	"context"
	"fmt"
	"net/netip"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"
	"golang.org/x/time/rate"

	"fastlet-egress/internal/policy"
)

// drain writes the lines that have queued.
func drain(s *Stream) {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	s.Run(ctx)
}

func TestLogLines(t *testing.T) {
	s, logs := newStream(t, Config{})
	var skip policy.ListBuilder
	skip.Add(policy.Target{Pattern: policy.Pattern{Name: "skip.test", Wildcard: true}}, "log_skip.always", 1)
	s.SetLogSkip(skip.List())

	expansion, failure := denied("a", "a.test.cluster.local"), resolved("a", "down.skip.test")
	expansion.Incidental, failure.Addrs, failure.Error = true, nil, "timeout"
	for _, e := range []Event{resolved("a", "a.test"), resolved("a", "up.skip.test"), expansion, failure, denied("a", "no.skip.test")} {
		s.Record(e)
	}
	drain(s)
	var got []string
	for _, line := range logs.All() {
		f := line.ContextMap()
		got = append(got, fmt.Sprintf("%v %v %v %v %v", f["opensandbox.event"], f["subject"], f["target.host"], f["target.ips"], f["error"]))
	}
	same(t, got, []string{
		"egress.outbound a a.test [203.0.113.10] <nil>", "egress.outbound a down.skip.test <nil> timeout", "egress.denied a no.skip.test <nil> <nil>",
	})
}

func TestAnAuditHitGetsALineBesideTheUsualOne(t *testing.T) {
	s, logs := newStream(t, Config{})
	lookup := resolved("a", "a.test")
	lookup.WouldDeny = "audit.deny.always:1"
	s.Record(lookup)
	s.Record(Event{Time: time.Now(), Kind: OpenFlow, Subject: "a", Allowed: true, WouldDeny: "audit.reachable.ports.cap", Destination: netip.AddrPortFrom(web, 25)})
	drain(s)
	var got []string
	for _, line := range logs.All() {
		f := line.ContextMap()
		got = append(got, fmt.Sprint(f["opensandbox.event"], " ", f["kind"], " ", f["rule"]))
	}
	same(t, got, []string{"egress.would_deny lookup audit.deny.always:1", "egress.outbound lookup default", "egress.would_deny flow audit.reachable.ports.cap"})
}

// sum adds up a field over all lines.
func sum(logs *observer.ObservedLogs, field string) (total int) {
	for _, line := range logs.FilterFieldKey(field).All() {
		total += int(line.ContextMap()[field].(uint64))
	}
	return total
}

func TestNoiseHidesNoNewNameAndNoDenial(t *testing.T) {
	subdomain := func(i int) policy.Name { return "noise-" + policy.Name(fmt.Sprint(i)) + ".noise.test" }
	scan := func(i int) Event {
		return Event{Kind: Packet, Subject: "a", Destination: netip.AddrPortFrom(web, uint16(i))}
	}
	unanswered := func(name policy.Name) Event {
		e := resolved("a", name)
		e.Addrs = nil
		return e
	}
	for name, c := range map[string]struct {
		noise func(i int) Event
		bad   Event
	}{
		"repeats":                 {func(int) Event { return resolved("a", "www.noise.test") }, resolved("a", "bad.noise.test")},
		"repeats of many names":   {func(i int) Event { return resolved("a", numbered(i%150)) }, resolved("a", "bad.test")},
		"repeated denials":        {func(int) Event { return denied("a", "www.noise.test") }, denied("a", "bad.noise.test")},
		"invented subdomains":     {func(i int) Event { return resolved("a", subdomain(i)) }, resolved("a", "bad.test")},
		"denied subdomains":       {func(i int) Event { return denied("a", subdomain(i)) }, denied("a", "bad.test")},
		"invented domains":        {func(i int) Event { return resolved("a", numbered(i)) }, denied("a", "bad.test")},
		"domains with no address": {func(i int) Event { return unanswered(numbered(i)) }, resolved("a", "bad.test")},
		"a port scan":             {scan, denied("a", "bad.test")},
		"a neighbour's denials":   {func(i int) Event { return denied("b", numbered(i)) }, denied("a", "bad.test")},
		"a neighbour's sighting":  {func(int) Event { return resolved("b", "bad.test") }, resolved("a", "bad.test")},
	} {
		t.Run(name, func(t *testing.T) {
			s, logs := newStream(t, Config{})
			const flood = 2000
			for i := range flood {
				noise := c.noise(i)
				noise.Time = c.bad.Time // so that no bucket refills
				s.Record(noise)
			}
			s.Record(c.bad)
			drain(s)
			same(t, logs.FilterField(zap.String("subject", "a")).FilterField(zap.String("target.host", string(c.bad.Name))).Len(), 1)
			written := logs.FilterFieldKey("kind").Len()
			same(t, written+sum(logs, "suppressed"), flood+1)
			same(t, written <= 451, true)
		})
	}
}

func TestForgottenSubjectsShareALineWhenTheLogIsBusy(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, logs := newStream(t, Config{})
		const subjects, burst = 1000, 10
		for i := range subjects {
			subject := s.stateOf(fmt.Sprint("s", i))
			subject.forgotten = true
			subject.log.leftOut.count(verdictDenied, repeat)
			s.log.unreported = append(s.log.unreported, subject)
		}
		s.log.reportLeftOut(t.Context(), rate.NewLimiter(1, burst))
		same(t, []int{logs.Len(), sum(logs, "suppressed_denied")}, []int{burst + 1, subjects})
	})
}

func TestWhatIsLeftOutIsReportedAndStaysNew(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, logs := newStream(t, Config{})
		ctx, stop := context.WithCancel(t.Context())
		defer stop()
		go s.log.run(ctx)
		record := func(e Event) {
			s.Record(e)
			synctest.Wait()
		}
		for i := range 500 {
			record(denied("a", numbered(i)))
		}
		record(denied("a", numbered(0)))
		time.Sleep(reportPeriod + linePeriod)
		report := logs.FilterField(zap.String("opensandbox.event", "egress.suppressed")).FilterField(zap.String("subject", "a"))
		same(t, []int{report.Len(), sum(report, "suppressed"), sum(report, "suppressed_new"), sum(report, "suppressed_denied")}, []int{1, 51, 50, 51})

		// Both names come behind repeats, which use up their own bucket.
		linesAfterRepeats := func(name policy.Name) int {
			logs.TakeAll()
			for range 100 {
				record(denied("a", numbered(1)))
			}
			record(denied("a", name))
			time.Sleep(time.Second)
			return logs.FilterField(zap.String("target.host", string(name))).Len()
		}
		same(t, linesAfterRepeats(numbered(499)), 1)
		same(t, linesAfterRepeats(numbered(0)), 0)
		time.Sleep(sightingPeriod)
		same(t, linesAfterRepeats(numbered(0)), 1)
	})
}

func TestLastTwoLabels(t *testing.T) {
	for name, want := range map[policy.Name]policy.Name{"": "", "test": "test", "a.test": "a.test", "c.b.a.test": "a.test"} {
		same(t, lastTwoLabels(name), want)
	}
}

func TestAUIDThatIsBoundAgainIsLoggedUnderItsNewName(t *testing.T) {
	subjects := &roster{}
	s, logs := newStream(t, Config{Subjects: subjects})
	for _, name := range []string{"first", "second"} {
		subjects.name = name
		subjects.gone.Delete("a")
		s.Record(resolved("a", "a.test"))
		subjects.gone.Store("a", true)
		s.Depart("a")
		same(t, s.Departures()[0].Name, name)
	}
	drain(s)
	var got []any
	for _, line := range logs.All() {
		got = append(got, line.ContextMap()["sandbox.name"])
	}
	same(t, got, []any{"first", "second"})
}
