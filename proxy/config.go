package proxy

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"fastlet-egress/internal/budget"
	"fastlet-egress/internal/cpu"
	"fastlet-egress/internal/credentials"
	"fastlet-egress/internal/events"
	"fastlet-egress/internal/policy"
	"fastlet-egress/proxy/intercept"
)

// Port is where the kernel rules redirect TCP to.
const Port = 15354

// DefaultMaxRelays is the default of Config.MaxRelays.
const DefaultMaxRelays = 4096

// Config holds the proxy's settings.
type Config struct {
	// Addrs are where the kernel redirects to. Each serves its own family only.
	Addrs []netip.AddrPort

	// Mark, unless zero, is set as SO_MARK on outgoing sockets, so that rules in
	// the same namespace can leave them alone.
	Mark uint32

	// MaxRelays counts connections from accept to close. Zero means the default.
	MaxRelays int

	// MaxRelaysPerSubject, unless zero, replaces the cap on what one subject may borrow.
	MaxRelaysPerSubject int

	// Sidecar says that there is only one subject, which may use all of every resource.
	Sidecar bool

	// Memory pays for relays and their buffers. Nil means no limit.
	Memory *budget.Account

	// Pacer makes a noisy subject wait when the process is near its CPU limit. Nil means no limit.
	Pacer *cpu.Pacer

	// Intercept is for the connections whose requests are read.
	Intercept intercept.Config

	// MaxDecrypted and MaxDecryptedPerSubject, unless zero, cap the decrypted connections.
	MaxDecrypted, MaxDecryptedPerSubject int

	// Chain is nil without a chained proxy.
	Chain Chain
}

func (c Config) withDefaults() (Config, error) {
	switch {
	case len(c.Addrs) == 0:
		return c, errors.New("no address to listen on")
	case c.MaxRelays < 0 || c.MaxRelaysPerSubject < 0:
		return c, fmt.Errorf("relay limits cannot be negative: %d in all, %d a subject", c.MaxRelays, c.MaxRelaysPerSubject)
	}
	c.MaxRelays = cmp.Or(c.MaxRelays, DefaultMaxRelays)
	// Few streams fit if each may have a large window, so the window follows the memory.
	c.Intercept.DownloadWindow = min(max(c.Memory.Most()/256, 256*budget.KiB), 4*budget.MiB)
	return c, nil
}

// Subjects says who is behind an address and what its lookups have earned.
type Subjects interface {
	// Active returns the active subject at an address, with its current rules. It never blocks.
	Active(source netip.Addr) (policy.Subject, bool)

	// Lease is what the subject's lookups have earned addr, for a new connection.
	Lease(subject policy.Subject, addr netip.Addr) policy.Lease

	// Remembered is Lease for judging an open connection again: it also counts
	// leases that have expired or were reloaded away, if their name is still allowed.
	Remembered(subject policy.Subject, addr netip.Addr) policy.Lease

	// LeasedNames lists the names through which the subject has a lease for addr.
	LeasedNames(subject policy.Subject, addr netip.Addr) []policy.Name

	// Vault returns the subject's vault as it is now, or nil.
	Vault(subject policy.Subject) *credentials.Vault
}

// Recorder takes the proxy's decisions, and the bytes of the connections that it allows.
type Recorder interface {
	events.Recorder
	Meter(uid string, target events.Target) *events.Meter
}

// Resolver looks up the names that rules allow.
type Resolver interface {
	// Addresses returns no addresses and no error for a name that does not exist.
	Addresses(ctx context.Context, name policy.Name, ipv6 bool) (policy.Resolution, error)

	// CachedAddresses is Addresses for an answer that needs no waiting.
	CachedAddresses(name policy.Name, ipv6 bool) (policy.Resolution, bool)

	// IsNXDomain reports whether the name does not exist at all.
	IsNXDomain(ctx context.Context, name policy.Name) bool
}

// timeouts is a value so that tests need not wait for the real ones.
type timeouts struct {
	silence       time.Duration // until a client that says nothing counts as nameless
	slowStarter   time.Duration // added if nameless means a reset: curl and git load their CAs after connecting
	leasedSilence time.Duration // added instead, if the address is leased
	preamble      time.Duration // to finish a ClientHello or request head
	connect       time.Duration // to resolve a name and reach one of its addresses
	attempt       time.Duration // for one address, while others remain
	flush         time.Duration // to deliver what a peer sent before it reset
	review        time.Duration // between checks of whether large buffers are still used
	flowName      time.Duration // until bytes that pass without a name are reported as a flow
	spare         time.Duration // for an origin connection to find another client
}

func defaultTimeouts() timeouts {
	return timeouts{
		silence:       500 * time.Millisecond,
		slowStarter:   time.Second,
		leasedSilence: time.Minute,
		review:        time.Second,
		preamble:      5 * time.Second,
		connect:       10 * time.Second,
		attempt:       2 * time.Second, // survives one lost SYN, which is resent after 1 s
		flowName:      time.Second,
		flush:         time.Second,
		spare:         4 * time.Second, // Apache and Node.js close an idle connection after 5 s
	}
}
