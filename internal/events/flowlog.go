package events

import (
	"cmp"
	"context"
	"slices"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"fastlet-egress/internal/background"
)

const (
	// flowLogPeriod and the period of the conntrack reader together stay under the promised 15 s.
	flowLogPeriod = 5 * time.Second

	// A subject may log flowLineBurst targets at once, and then flowLinesPerPeriod in each period.
	flowLineBurst      = 1024
	flowLinesPerPeriod = 128

	// podFlowLines is what all subjects may log in one period. It is divided between those
	// that have traffic, but each gets minFlowLines.
	podFlowLines = 1024
	minFlowLines = 4

	// pausePerLine lets the log's queue drain between subjects, as it drops what does not fit.
	pausePerLine = 100 * time.Microsecond
)

// flowLog writes the traffic that flow records have gained.
type flowLog struct {
	enabled atomic.Bool
	log     *zap.Logger
}

// flowLogState is what the flow log keeps about one subject.
type flowLogState struct {
	pending bool // some record has unlogged traffic, or missing is not zero
	debt    int  // how much of flowLineBurst is used up

	missing        Traffic // that no line will show
	missingTargets int
}

func (l *flowLogState) leaveOut(traffic Traffic) {
	if traffic != (Traffic{}) {
		l.missing, l.missingTargets = l.missing.Plus(traffic), l.missingTargets+1
	}
}

// SetFlowLog turns the log's flow lines on or off.
func (s *Stream) SetFlowLog(on bool) { s.flows.log.enabled.Store(on) }

// runFlows reads the meters, logs the flows and drops old histories, until ctx ends.
func (s *Stream) runFlows(ctx context.Context) {
	background.Every(ctx, flowLogPeriod, func() {
		s.logFlows()
		s.expireHistories(time.Now())
	})
	s.logFlows()
}

func (s *Stream) logFlows() {
	type backlog struct {
		subject *subjectState
		targets int
	}
	var backlogs []backlog
	for _, subject := range s.selectStates("") {
		s.readMeters(subject)
		if targets, pending := subject.beginFlowLogPeriod(); pending {
			backlogs = append(backlogs, backlog{subject, targets})
		}
	}
	// Quiet subjects go first, and leave what they do not need to the busy ones.
	slices.SortFunc(backlogs, func(a, b backlog) int { return cmp.Compare(a.targets, b.targets) })
	left := podFlowLines
	for i, b := range backlogs {
		lines := s.logFlowsOf(b.subject, max(left/(len(backlogs)-i), minFlowLines))
		left -= lines
		time.Sleep(time.Duration(lines) * pausePerLine)
	}
}

// beginFlowLogPeriod returns how many of the subject's targets have traffic to log.
func (s *subjectState) beginFlowLogPeriod() (targets int, pending bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	state := &s.flows.log
	state.debt = max(state.debt-flowLinesPerPeriod, 0)
	if !state.pending {
		return 0, false
	}
	for _, record := range s.flows.records {
		if record.unlogged != (Traffic{}) {
			targets++
		}
	}
	return targets, true
}

// logFlowsOf writes at most limit lines and one for the rest, and returns how many it wrote.
func (s *Stream) logFlowsOf(subject *subjectState, limit int) int {
	subject.mu.Lock()
	lines, left := subject.flows.takeLines(limit)
	subject.mu.Unlock()

	who := SubjectFields(subject.uid, *subject.identity.Load())
	if source := s.sourceOf(subject); source.IsValid() {
		who = append(who, zap.Stringer("source", source))
	}
	for _, line := range lines {
		fields := append([]zap.Field{zap.String("opensandbox.event", "egress.flow"), zap.String("kind", string(OpenFlow))}, who...)
		if line.Name != "" {
			fields = append(fields, zap.String("target.host", string(line.Name)))
		}
		fields = append(fields, zap.Strings("target.ips", []string{line.Addr.String()}), zap.Uint16("target.port", line.Port), zap.String("protocol", line.Protocol))
		s.flows.log.log.Info("egress flow", append(fields, trafficFields(line.Traffic)...)...)
	}
	if left.missingTargets > 0 {
		event := []zap.Field{zap.String("opensandbox.event", "egress.flows_missing"), zap.Int("destinations", left.missingTargets)}
		s.flows.log.log.Warn("egress flows missing: too many destinations to log each", slices.Concat(event, who, trafficFields(left.missing))...)
	}
	return len(lines)
}

func trafficFields(t Traffic) []zap.Field {
	return []zap.Field{zap.Uint64("flows", t.Flows), zap.Uint64("bytes.sent", t.Sent), zap.Uint64("bytes.received", t.Received)}
}

type flowLine struct {
	Target
	Traffic
	record *flowRecord
}

// takeLines empties the subject's backlog into at most limit lines, and a sum of the rest.
// Half of the lines go to the heaviest targets, and half to those that the log has never
// shown. So neither many small flows nor many large ones hide the other kind.
func (h *flowHistory) takeLines(limit int) (lines []flowLine, left flowLogState) {
	for target, record := range h.records {
		if record.unlogged != (Traffic{}) {
			lines = append(lines, flowLine{target, record.unlogged, record})
			record.unlogged = Traffic{}
		}
	}
	limit = min(limit, flowLineBurst-h.log.debt)
	if len(lines) > limit {
		slices.SortFunc(lines, func(a, b flowLine) int { return cmp.Compare(b.weight(), a.weight()) })
		slices.SortStableFunc(lines[limit/2:], func(a, b flowLine) int { return cmp.Compare(a.record.logRank(), b.record.logRank()) })
		for _, line := range lines[limit:] {
			h.log.leaveOut(line.Traffic)
		}
		lines = lines[:limit]
	}
	for _, line := range lines {
		line.record.logged = true
	}
	left, h.log = h.log, flowLogState{debt: h.log.debt + len(lines)}
	return lines, left
}

func (r *flowRecord) logRank() int {
	if r.logged {
		return 1
	}
	return 0
}
