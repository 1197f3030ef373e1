package proxy

import (
	"maps"
	"net/netip"
	"slices"
	"sync"
	"time"

	"fastlet-egress/internal/budget"
	"fastlet-egress/internal/policy"
	"fastlet-egress/proxy/intercept"
)

const (
	maxSpares           = 128
	maxSparesPerSubject = 32
)

// spareCost is TLS with enlarged buffers, and a socket whose buffers have not grown.
var spareCost = budget.Cost{Heap: 64 * budget.KiB, Kernel: 4*budget.KiB + 2*smallBuffer}

// spare is an origin connection whose client has gone. It carries no bytes. A later client of the
// same subject may get it in place of a new connection, and is judged exactly as if that had been dialled.
type spare struct {
	path   sparePath
	stream stream // its conn has ended
	tls    *intercept.Spare
	expiry *time.Timer
}

// sparePath is who has made a connection, and where it leads.
type sparePath struct {
	uid        string
	activation uint64
	name       policy.Name
	peer       netip.AddrPort
	tunnel     policy.Tunnel
}

func (s *spare) close() {
	s.stream.socket.reset()
	s.stream.in.stop()
	s.stream.out.stop()
}

// spares holds the spare connections of all subjects. It is safe for concurrent use. Each spare has a timer
// that closes it, and Server.Serve closes the ones that are left.
type spares struct {
	quota  *budget.Quota
	memory *budget.Account

	mu        sync.Mutex              // guards bySubject, and is taken after conn.mu
	bySubject map[netip.Addr][]*spare // the oldest first
}

func newSpares(cfg Config) *spares {
	limits := budget.Limits{Total: maxSpares, Guaranteed: maxSparesPerSubject, Max: maxSparesPerSubject, Account: cfg.Memory, UnitCost: spareCost}
	return &spares{quota: cfg.newQuota(limits), memory: cfg.Memory, bySubject: map[netip.Addr][]*spare{}}
}

// add keeps nothing while memory is short, since a spare only makes things faster.
func (p *spares) add(subject netip.Addr, s *spare, lifetime time.Duration) (added bool) {
	if p.memory.Left() < p.memory.Most()/2 || p.quota.Take(s.path.uid, 1) != nil {
		return false
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.bySubject[subject] = append(p.bySubject[subject], s)
	s.expiry = time.AfterFunc(lifetime, func() { p.closeIf(subject, func(other *spare) bool { return other == s }) })
	return true
}

// take returns a spare that is still open, or nil. If the caller has to dial, one spare that it cannot use is
// closed first. So spares never make a subject hold more connections to an origin than its clients have needed at once.
func (p *spares) take(subject netip.Addr, path sparePath, kind intercept.SpareKind) *spare {
	p.mu.Lock()
	defer p.mu.Unlock()
	for {
		s := p.removeNewest(subject, func(s *spare) bool { return s.path == path && s.tls.Kind == kind })
		if s == nil {
			break
		}
		if s.stream.socket.idle() {
			return s
		}
		s.close()
	}
	if s := p.removeNewest(subject, func(s *spare) bool { return s.path == path }); s != nil {
		s.close()
	}
	return nil
}

func (p *spares) closeIf(subject netip.Addr, matches func(*spare) bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for s := p.removeNewest(subject, matches); s != nil; s = p.removeNewest(subject, matches) {
		s.close()
	}
}

func (p *spares) closeOf(subject netip.Addr) { p.closeIf(subject, func(*spare) bool { return true }) }

func (p *spares) closeAll() {
	p.mu.Lock()
	subjects := slices.Collect(maps.Keys(p.bySubject))
	p.mu.Unlock()
	for _, subject := range subjects {
		p.closeOf(subject)
	}
}

// removeNewest returns nil if no spare matches. It needs mu.
func (p *spares) removeNewest(subject netip.Addr, matches func(*spare) bool) *spare {
	list := p.bySubject[subject]
	for i, s := range slices.Backward(list) {
		if !matches(s) {
			continue
		}
		p.bySubject[subject] = slices.Delete(list, i, i+1)
		if len(list) == 1 {
			delete(p.bySubject, subject)
		}
		s.expiry.Stop()
		p.quota.Release(s.path.uid, 1)
		return s
	}
	return nil
}

func (c *conn) pathOf(relay policy.Relay, tunnel policy.Tunnel) sparePath {
	return sparePath{uid: c.uid, activation: c.activation, name: relay.Name, peer: peerOf(relay), tunnel: tunnel}
}

// leaveSpare takes the upstream away from an origin connection that is about to end, if there is room for a spare.
func (c *conn) leaveSpare(upstream stream, tls *intercept.Spare) {
	c.mu.Lock()
	defer c.mu.Unlock()
	s := &spare{path: c.pathOf(c.relay, c.tunnel), stream: upstream, tls: tls}
	if !c.ended && c.server.spares.add(c.subjectAddr, s, c.server.timeouts.spare) {
		c.upstream, c.tuners = nil, nil
	}
}

// takeSpare sets c.spare, and returns the spare's socket or nil. Only origin connections get one.
func (c *conn) takeSpare(relay policy.Relay, tunnel policy.Tunnel) *socket {
	if c.parent == nil {
		return nil
	}
	c.spare = c.server.spares.take(c.subjectAddr, c.pathOf(relay, tunnel), c.spareKind)
	if c.spare == nil {
		return nil
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.spare.stream.conn = c
	c.tuners = append(c.tuners, c.spare.stream.in, c.spare.stream.out)
	if c.ended {
		c.spare.close()
	}
	return c.spare.stream.socket
}
