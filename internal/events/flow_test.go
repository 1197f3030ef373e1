package events

import (
	"math/rand/v2"
	"net/netip"
	"slices"
	"strconv"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/zap/zaptest/observer"

	"fastlet-egress/internal/budget"
)

func nthTarget(n int) Target {
	return Target{Addr: netip.AddrFrom4([4]byte{198, 18, byte(n >> 8), byte(n)}), Port: 443, Protocol: "tcp"}
}

func trafficOf(page FlowPage) (total Traffic) {
	for _, flow := range page.Flows {
		total = total.Plus(flow.Traffic)
	}
	for _, missing := range page.Missing {
		total = total.Plus(missing)
	}
	return total
}

// logged sums the lines of the flow log, and counts those that show a target.
func logged(logs *observer.ObservedLogs) (total Traffic, targets int) {
	for _, line := range logs.All() {
		fields := line.ContextMap()
		total = total.Plus(Traffic{fields["flows"].(uint64), fields["bytes.sent"].(uint64), fields["bytes.received"].(uint64)})
		if fields["opensandbox.event"] == "egress.flow" {
			targets++
		}
	}
	return total, targets
}

func TestEveryByteIsShownOrSaidToBeMissing(t *testing.T) {
	memory := budget.New(256*budget.MiB, nil).Account(budget.Events)
	s, logs := newStream(t, Config{Memory: memory})
	s.SetFlowLog(true)
	random, idle := rand.New(rand.NewPCG(1, 2)), memory.Held()
	var want Traffic
	const periods, subjects = 4, 8
	for range periods {
		for range 20000 {
			traffic := Traffic{random.Uint64N(2), 1 + random.Uint64N(1000), random.Uint64N(1000)}
			s.AddTraffic(strconv.Itoa(random.IntN(subjects)), nthTarget(random.IntN(1<<16)), traffic)
			want = want.Plus(traffic)
		}
		s.logFlows()
	}
	same(t, trafficOf(s.Flows(FlowQuery{})), want)
	total, targets := logged(logs)
	same(t, total, want)
	if targets == 0 || targets > periods*podFlowLines {
		t.Errorf("%d lines were logged", targets)
	}
	if held := memory.Held() - idle; held > sharedFlowBytes {
		t.Errorf("the records hold %v", held)
	}
}

func TestNoiseHidesNoTarget(t *testing.T) {
	s, logs := newStream(t, Config{})
	s.SetFlowLog(true)
	shown := func(uid string, target Target) bool {
		return slices.ContainsFunc(logs.All(), func(line observer.LoggedEntry) bool {
			fields := line.ContextMap()
			ips, _ := fields["target.ips"].([]any)
			return fields["subject"] == uid && len(ips) == 1 && ips[0] == target.Addr.String()
		})
	}
	noise := func(first, count int, bytes uint64) {
		for n := range count {
			s.AddTraffic("noisy", nthTarget(first+n), Traffic{Flows: 1, Sent: bytes})
		}
	}
	upload, secret := Target{Addr: web, Port: 443}, Target{Addr: web.Next(), Port: 443}

	noise(0, 3*MaxFlows, 60)
	s.AddTraffic("noisy", upload, Traffic{Flows: 1, Sent: 5000})
	s.AddTraffic("quiet", upload, Traffic{Flows: 1, Sent: 1})
	noise(3*MaxFlows, 3*MaxFlows, 60)
	s.logFlows()
	to, _ := ParseTo(web.String() + ":443")
	if page := s.Flows(FlowQuery{To: to}); len(page.Flows) != 2 || !shown("noisy", upload) || !shown("quiet", upload) {
		t.Errorf("many small flows hide a larger one: %+v", page.Flows)
	}

	// Heavy targets that the log has shown before leave room for a light one that it has not.
	for range 8 {
		noise(0, 2*flowLinesPerPeriod, 1<<20)
		s.logFlows()
	}
	noise(0, 2*flowLinesPerPeriod, 1<<20)
	s.AddTraffic("noisy", secret, Traffic{Flows: 1, Sent: 100})
	s.logFlows()
	if !shown("noisy", secret) {
		t.Error("large flows hide a new target")
	}
}

func TestSinceLeavesOutOldTraffic(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, _ := newStream(t, Config{})
		const minutes = 600
		for range minutes {
			s.AddTraffic("a", nthTarget(1), Traffic{Sent: 1})
			time.Sleep(time.Minute)
		}
		same(t, s.Totals("a"), Traffic{Sent: minutes})
		for _, span := range []time.Duration{time.Minute, time.Hour, minutes * time.Minute} {
			flow := s.Flows(FlowQuery{Since: time.Now().Add(-span)}).Flows[0]
			// The record may reach further back than was asked, and then says so.
			same(t, flow.Sent, uint64(time.Since(flow.First)/time.Minute))
			if flow.Sent < uint64(span/time.Minute) || span == time.Minute && flow.Sent != 1 {
				t.Errorf("the last %v hold %d minutes", span, flow.Sent)
			}
		}
		same(t, s.Flows(FlowQuery{Since: time.Now()}).Flows, nil)
	})
}

func TestAMeterReportsWhileItRuns(t *testing.T) {
	s, _ := newStream(t, Config{Subjects: &roster{}})
	meter := s.Meter("a", Target{Addr: web, Port: 80})
	meter.Sent(24)
	same(t, s.Totals("a"), Traffic{Flows: 1, Sent: 24})
	meter.Rename("late.test")
	meter.Received(100)
	meter.Close()
	to, _ := ParseTo("*.test")
	same(t, trafficOf(s.Flows(FlowQuery{To: to})), Traffic{Received: 100})
	same(t, s.Totals("a"), Traffic{Flows: 1, Sent: 24, Received: 100})
}

func TestALargeHistoryGoesBeforeManySmallOnes(t *testing.T) {
	subjects := &roster{}
	s, _ := newStream(t, Config{Subjects: subjects})
	job := func(uid string, targets int) {
		for n := range targets {
			s.AddTraffic(uid, nthTarget(n), Traffic{Flows: 1})
		}
		subjects.gone.Store(uid, true)
		s.Depart(uid)
	}
	const quiet, noisy = 100, 4
	for n := range quiet {
		job("quiet"+strconv.Itoa(n), 3)
	}
	for n := range noisy {
		job("noisy"+strconv.Itoa(n), MaxFlows)
	}
	s.expireHistories(time.Now().Add(time.Minute))
	for n := range quiet {
		same(t, s.Totals("quiet"+strconv.Itoa(n)).Flows, 3)
	}
	if kept := len(s.Departures()); kept >= quiet+noisy {
		t.Errorf("all %d histories are kept", kept)
	}

	// Many jobs that did nothing make way for one that has just ended.
	for n := range maxDeparted {
		s.Open("idle" + strconv.Itoa(n))
		job("idle"+strconv.Itoa(n), 0)
	}
	job("latest", 40)
	s.expireHistories(time.Now())
	same(t, s.Totals("latest").Flows, 40)
	same(t, len(s.Departures()), maxDeparted)
}

func TestAUIDThatIsBoundAgainKeepsOnlyItsRecords(t *testing.T) {
	subjects := &roster{}
	s, _ := newStream(t, Config{Subjects: subjects})
	s.Record(resolved("a", "old.test"))
	s.AddTraffic("a", nthTarget(1), Traffic{Flows: 1})
	subjects.gone.Store("a", true)
	s.Depart("a")
	subjects.gone.Delete("a")

	same(t, names(s.Read(Query{})), nil)
	same(t, len(s.Usage("a").Names)+len(s.Usage("a").Flows), 0)
	same(t, len(s.Flows(FlowQuery{}).Flows), 1)
	s.AddTraffic("a", nthTarget(1), Traffic{Flows: 1})
	same(t, len(s.Usage("a").Flows), 1)
}
