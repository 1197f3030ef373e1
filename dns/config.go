// Package dns is the DNS server that sandboxes talk to. It judges each question
// under the policy of the subject that sent it, and lets no answer leave before
// the kernel holds the leases for its addresses.
//
// All decisions are made in lookup.go. Messages are parsed and packed in one of two
// ways: by miekg/dns, which takes any message (general.go), or by a fast path for
// common queries (fast.go). The tests check that both give the same replies.
package dns

import (
	"cmp"
	"context"
	"errors"
	"net/netip"
	"time"

	"fastlet-egress/internal/budget"
	"fastlet-egress/internal/cpu"
	"fastlet-egress/internal/policy"
	"fastlet-egress/internal/resolver"
)

// Port is where the kernel rules redirect port 53 to.
const Port = 15353

// The values that a Config's zero fields take.
const (
	DefaultQueriesPerSubject     = 256
	DefaultConnectionsPerSubject = 32
	DefaultIdleTimeout           = 10 * time.Second
	DefaultTransferTimeout       = 5 * time.Second
	DefaultAdmitTimeout          = 5 * time.Second
)

// Config says where and how a Server answers. Only Addrs is required.
type Config struct {
	// Addrs are bound for UDP and TCP. An unspecified address stands for all
	// addresses of its own family.
	Addrs []netip.AddrPort

	// IPv6 forwards AAAA questions. Without it they get an empty answer, unless
	// the name's A lookup fails or is denied.
	IPv6 bool

	// Memory pays for waiting queries, their answers and socket buffers. If it is nil, there is no limit.
	Memory *budget.Account

	// Pacer holds back the queries of a noisy subject. If it is nil, none are held back.
	Pacer Pacer

	QueriesPerSubject     int // that wait for an upstream; as many may wait for a lease, and as many for an A lookup
	ConnectionsPerSubject int // over TCP

	IdleTimeout     time.Duration // of a TCP connection between queries
	TransferTimeout time.Duration // to read or write one TCP message
	AdmitTimeout    time.Duration // for Subjects.Admit

	Now func() time.Time // the resolver's clock; time.Now if nil
}

func (c Config) withDefaults() (Config, error) {
	switch {
	case len(c.Addrs) == 0:
		return c, errors.New("the DNS server has no address to listen on")
	case min(c.QueriesPerSubject, c.ConnectionsPerSubject) < 0 || min(c.IdleTimeout, c.TransferTimeout, c.AdmitTimeout) < 0:
		return c, errors.New("the DNS server's limits cannot be negative")
	}
	c.QueriesPerSubject = cmp.Or(c.QueriesPerSubject, DefaultQueriesPerSubject)
	c.ConnectionsPerSubject = cmp.Or(c.ConnectionsPerSubject, DefaultConnectionsPerSubject)
	c.IdleTimeout = cmp.Or(c.IdleTimeout, DefaultIdleTimeout)
	c.TransferTimeout = cmp.Or(c.TransferTimeout, DefaultTransferTimeout)
	c.AdmitTimeout = cmp.Or(c.AdmitTimeout, DefaultAdmitTimeout)
	if c.Pacer == nil {
		c.Pacer = cpu.NewPacer(cpu.Limit{})
	}
	if c.Now == nil {
		c.Now = time.Now
	}
	return c, nil
}

// Subjects knows who is asking, under which policy, and what the kernel holds.
type Subjects interface {
	// Ask judges a question from source, and never blocks. wantsAddress is true
	// for A and AAAA. An unknown or inactive source gets the zero Subject and
	// policy.ReasonInactive. The server asks about the root name to learn
	// which subject a new TCP connection belongs to.
	Ask(source netip.Addr, name policy.Name, wantsAddress bool) (policy.Subject, policy.Lookup)

	// Leased reports whether the answer is allowed under subject.Rules and the
	// kernel already holds all its leases. It never blocks.
	Leased(subject policy.Subject, answer policy.Resolution) bool

	// Admit judges the answer, CNAME chain included, under the policy in force
	// now, and returns once the kernel holds its leases.
	Admit(ctx context.Context, subject policy.Subject, answer policy.Resolution) (policy.Lookup, error)
}

// Pacer shares out a limited CPU. *cpu.Pacer is one.
type Pacer interface {
	Charge(uid string, cost time.Duration) (wait time.Duration)
	Wait(ctx context.Context, uid string, cost time.Duration) error
}

// Resolver finds answers. *resolver.Resolver is one.
type Resolver interface {
	// Cached never blocks, and returns nil for an answer that it does not hold.
	Cached(resolver.Query) *resolver.Answer
	Resolve(context.Context, resolver.Query) (*resolver.Answer, error)
}
