package events

import (
	"cmp"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"fastlet-egress/internal/budget"
	"fastlet-egress/internal/policy"
)

// A subject always has room for ownFlows records, and for up to MaxFlows while its quota allows.
const (
	MaxFlows            = 4096
	ownFlows            = 8
	guaranteedFlowBytes = 32 << 10
	sharedFlowBytes     = 8 << 20

	// flowOverhead is a record with all its periods and its map entry, without the name.
	flowOverhead = 320

	// A record that has been idle for staleAfter makes room before any other does.
	staleAfter = 24 * time.Hour
)

// flowHistory holds one subject's flow records.
type flowHistory struct {
	records map[Target]*flowRecord
	bytes   int // what the records hold of the quota
	total   Traffic

	evicted      Traffic // of the records that had to make room
	lastEviction time.Time

	log flowLogState
}

type flowRecord struct {
	periods  []period // oldest first
	unlogged Traffic
	logged   bool // it has had a line in the log

	// ofEarlierLife says that the subject has been bound again, and has not used the target since.
	ofEarlierLife bool
}

// period is a record's traffic between two Unix times.
type period struct {
	first, last int64
	Traffic
}

// A record begins a new period each minute, and joins old ones to keep at most maxPeriods.
const (
	periodSeconds = 60
	maxPeriods    = 4
)

func (r *flowRecord) add(traffic Traffic, now int64) {
	if len(r.periods) == 0 || now-r.latest().first >= periodSeconds {
		if len(r.periods) == maxPeriods {
			r.joinTwoPeriods(now)
		}
		r.periods = append(r.periods, period{first: now})
	}
	r.ofEarlierLife = r.ofEarlierLife && traffic.Flows == 0
	latest := r.latest()
	latest.last, latest.Traffic = now, latest.Plus(traffic)
}

func (r *flowRecord) latest() *period { return &r.periods[len(r.periods)-1] }

// joinTwoPeriods joins the neighbours that are shortest for their age, so recent traffic stays the most exact.
func (r *flowRecord) joinTwoPeriods(now int64) {
	coarseness := func(i int) float64 {
		return float64(r.periods[i+1].last-r.periods[i].first) / float64(max(now-r.periods[i+1].last, 0)+periodSeconds)
	}
	best := 0
	for i := 1; i+1 < len(r.periods); i++ {
		if coarseness(i) < coarseness(best) {
			best = i
		}
	}
	older, newer := r.periods[best], r.periods[best+1]
	r.periods = slices.Replace(r.periods, best, best+2, period{older.first, newer.last, older.Plus(newer.Traffic)})
}

// since sums the periods that end at or after a Unix time.
func (r *flowRecord) since(start int64) (sum period, found bool) {
	for _, p := range r.periods {
		if p.last >= start {
			sum, found = period{cmp.Or(sum.first, p.first), p.last, sum.Plus(p.Traffic)}, true
		}
	}
	return sum, found
}

func (h *flowHistory) appendRecords(flows []Flow, uid string, q FlowQuery) []Flow {
	for target, record := range h.records {
		if sum, found := record.since(q.Since.Unix()); found && q.To.matches(target.Name, target.Addr, target.Port) {
			flows = append(flows, Flow{uid, target, sum.Traffic, time.Unix(sum.first, 0), time.Unix(sum.last, 0)})
		}
	}
	return flows
}

// flowKeeper adds to the subjects' flow histories. Its methods need subject.mu.
type flowKeeper struct {
	quota                            *budget.Quota // in bytes
	log                              *flowLog
	flows, sent, received, evictions prometheus.Counter
}

func newFlowKeeper(memory *budget.Account, log *flowLog, reg prometheus.Registerer) *flowKeeper {
	with := promauto.With(reg)
	bytes := with.NewCounterVec(prometheus.CounterOpts{Name: "egress_flow_bytes_total", Help: "Bytes of allowed flows, as the sandboxes see them."}, []string{"direction"})
	return &flowKeeper{
		quota: budget.NewQuota(budget.Limits{Total: sharedFlowBytes, Guaranteed: guaranteedFlowBytes, Account: memory, UnitCost: budget.Cost{Heap: 1}}),
		log:   log, sent: bytes.WithLabelValues("sent"), received: bytes.WithLabelValues("received"),
		flows: with.NewCounter(prometheus.CounterOpts{Name: "egress_flows_total", Help: "Allowed flows, in the kernel or through the proxy."}),
		evictions: with.NewCounter(prometheus.CounterOpts{
			Name: "egress_flow_records_evicted_total", Help: "Flow records that were dropped from a full history.",
		}),
	}
}

func (k *flowKeeper) add(subject *subjectState, target Target, traffic Traffic, now time.Time) {
	k.flows.Add(float64(traffic.Flows))
	k.sent.Add(float64(traffic.Sent))
	k.received.Add(float64(traffic.Received))
	if subject.forgotten || subject.uid == "" {
		return
	}
	h := &subject.flows
	record := h.records[target]
	if record == nil {
		record = k.newRecord(subject, target, now)
	}
	record.add(traffic, now.Unix())
	h.total = h.total.Plus(traffic)
	if k.log.enabled.Load() {
		record.unlogged, h.log.pending = record.unlogged.Plus(traffic), true
	}
}

// newRecord always succeeds: were a full history to refuse, noise would hide all that follows it.
func (k *flowKeeper) newRecord(subject *subjectState, target Target, now time.Time) *flowRecord {
	h, size := &subject.flows, flowOverhead+len(target.Name)
	switch {
	case len(h.records) < ownFlows:
		k.quota.Force(subject.uid, size)
	case len(h.records) >= MaxFlows || k.quota.Take(subject.uid, size) != nil:
		k.evict(subject, len(h.records)/4, now)
		k.quota.Force(subject.uid, size)
	}
	if h.records == nil {
		h.records = map[Target]*flowRecord{}
	}
	target.Name = policy.Name(strings.Clone(string(target.Name))) // it may be part of a whole preamble
	record := &flowRecord{}
	h.records[target], h.bytes = record, h.bytes+size
	return record
}

// evict drops the stale records and then the lightest, oldest first. So to push a record
// out, a sandbox has to send more than it holds to thousands of other targets.
func (k *flowKeeper) evict(subject *subjectState, count int, now time.Time) {
	type candidate struct {
		target Target
		period
		rank uint64
	}
	h := &subject.flows
	candidates := make([]candidate, 0, len(h.records))
	for target, record := range h.records {
		c := candidate{target: target}
		c.period, _ = record.since(0)
		if now.Sub(time.Unix(c.last, 0)) < staleAfter {
			c.rank = 1 + c.weight()
		}
		candidates = append(candidates, c)
	}
	slices.SortFunc(candidates, func(a, b candidate) int { return cmp.Or(cmp.Compare(a.rank, b.rank), cmp.Compare(a.last, b.last)) })
	freed := 0
	for _, c := range candidates[:count] {
		h.log.leaveOut(h.records[c.target].unlogged)
		h.evicted, h.lastEviction = h.evicted.Plus(c.Traffic), now
		freed += flowOverhead + len(c.target.Name)
		delete(h.records, c.target)
	}
	h.records = maps.Collect(maps.All(h.records)) // a map never shrinks by itself
	h.bytes -= freed
	k.quota.Release(subject.uid, freed)
	k.evictions.Add(float64(count))
}

func (k *flowKeeper) release(subject *subjectState) {
	k.quota.Release(subject.uid, subject.flows.bytes)
	subject.flows = flowHistory{}
}
