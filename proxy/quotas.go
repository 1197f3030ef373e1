package proxy

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"
	"golang.org/x/time/rate"

	"fastlet-egress/internal/budget"
	"fastlet-egress/proxy/intercept"
)

// What a subject may have of the relays, unless Config says otherwise.
const (
	guaranteedRelays = 64
	borrowedRelays   = 1024
)

// relayCost is the most that a relay can hold until its buffers grow: its goroutines,
// its two sockets, and both directions stalled.
var relayCost = budget.Cost{Heap: 12*budget.KiB + 2*chunkSize, Kernel: 8*budget.KiB + 4*smallBuffer}

// newRelayQuota keeps the reserve large enough for 32 subjects that come late.
func newRelayQuota(cfg Config) *budget.Quota {
	affordable := int(min(cfg.Memory.Most()/relayCost.Total(), budget.Bytes(cfg.MaxRelays)))
	limits := budget.Limits{
		Total: cfg.MaxRelays, Minimum: min(affordable/256, guaranteedRelays), Guaranteed: guaranteedRelays,
		Max: cmp.Or(cfg.MaxRelaysPerSubject, borrowedRelays), Account: cfg.Memory, UnitCost: relayCost,
	}
	if cfg.Sidecar {
		limits.Max = cfg.MaxRelaysPerSubject
	}
	return cfg.newQuota(limits)
}

// newPreambleQuota counts the preambles that have outgrown one chunk.
func newPreambleQuota(cfg Config) *budget.Quota {
	return cfg.newQuota(budget.Limits{Guaranteed: 16, Max: 128, Account: cfg.Memory, UnitCost: budget.Cost{Heap: maxPreamble}})
}

// streamCost covers what the interceptor charges for an HTTP/2 request with a small head, but for its download window.
const streamCost = 176 * budget.KiB

// newSessionQuota counts, in bytes, what the interceptor holds for connections and requests. The minimum
// pays for two connections with a request each, as a client may begin one before its last has been given back.
func newSessionQuota(cfg Config) *budget.Quota {
	oneRequest := sessionCost + intercept.HTTP2Cost + firstOriginCost + tunnelCost + streamCost + cfg.Intercept.DownloadWindow
	minimum := 2 * oneRequest
	return cfg.newQuota(budget.Limits{
		Minimum: int(minimum), Guaranteed: int(max(8*budget.MiB, minimum)), Account: cfg.Memory, UnitCost: budget.Cost{Heap: 1},
	})
}

// newQuota keeps no reserve in a sidecar, whose one subject has no neighbours.
func (c Config) newQuota(limits budget.Limits) *budget.Quota {
	if c.Sidecar {
		limits.Minimum = math.MaxInt
	}
	return budget.NewQuota(limits)
}

// limit is one reason to turn an allowed or unjudged connection away.
type limit struct {
	reached string // says what has run out
	remedy  string
	counter prometheus.Counter
	warn    rate.Sometimes
}

// limits are the proxy's limits, by their label in egress_proxy_turned_away_total.
type limits struct{ subject, total, memory, sourcePorts, decrypted *limit }

func newLimits(turnedAway *prometheus.CounterVec) limits {
	newLimit := func(label, reached, remedy string) *limit {
		return &limit{reached, remedy, turnedAway.WithLabelValues(label), rate.Sometimes{Interval: warnEvery}}
	}
	return limits{
		subject:     newLimit("subject", "the sandbox is at its limit of relays", "OPENSANDBOX_EGRESS_MAX_RELAYS_PER_SUBJECT"),
		total:       newLimit("total", "the pod has no more relays for this sandbox", "OPENSANDBOX_EGRESS_MAX_RELAYS"),
		memory:      newLimit("memory", "the proxy has no more memory for this sandbox", "the container's memory limit"),
		decrypted:   newLimit("decrypted", "the sandbox or the pod is at its limit of decrypted connections", "the settings that end in TLS_CAPACITY"),
		sourcePorts: newLimit("source_ports", "the sandbox has used its source ports, which stay in TIME_WAIT for a minute", "net.ipv4.ip_local_port_range"),
	}
}

// ruleLimit is the rule in the event of a connection that a limit turned away.
const ruleLimit = "limit"

// warnEvery is how often each kind of warning may be logged.
const warnEvery = 10 * time.Second

// turnAway counts and logs that a subject has met a limit. held is how much it has of the resource.
func (s *Server) turnAway(uid string, l *limit, held int) *refusal {
	l.counter.Inc()
	l.warn.Do(func() {
		s.log.Warn("resetting new connections: "+l.reached, zap.String("subject", uid), zap.Int("limit", held), zap.String("setting", l.remedy))
	})
	return &refusal{rule: ruleLimit, cause: fmt.Errorf("%s: it holds %d; see %s", l.reached, held, l.remedy)}
}

// takeRelay counts a new connection against its subject's quota.
func (s *Server) takeRelay(uid string) *refusal {
	err := s.relays.Take(uid, 1)
	if err == nil {
		return nil
	}
	reached := s.limits.total
	switch {
	case errors.Is(err, budget.ErrSubjectLimit):
		reached = s.limits.subject
	case s.cfg.Memory.Left() < relayCost.Times(s.cfg.MaxRelays-s.relays.InUse()).Total():
		reached = s.limits.memory
	}
	return s.turnAway(uid, reached, s.relays.Held(uid))
}
