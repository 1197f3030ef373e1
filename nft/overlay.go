package nft

import (
	"errors"
	"fmt"
	"slices"

	"github.com/google/nftables"
	"go4.org/netipx"

	"fastlet-egress/internal/policy"
)

const (
	// maxMirroredRanges is how many of the operator's ranges are repeated in each
	// subject's deny set, where OpenSandbox's verify script looks for them. The
	// shared set enforces them either way; a thousand would add seconds to a reload.
	maxMirroredRanges = 64

	// rangesPerFill keeps one step of staging to some tens of milliseconds, which
	// is how long a lease may have to wait behind it.
	rangesPerFill = 8192

	// The kernel walks the whole set at each commit. To keep filling a large set from taking
	// quadratic time, each step adds at least this fraction of what the set already holds.
	// The last steps are then longer, and so is a lease's wait.
	fillDivisor = 8

	bytesPerRange = 80 // on the wire, for IPv6
)

// bank is one of two places for the overlay's sets. A new overlay is filled in
// the idle bank, over as many transactions as it takes. One last transaction then
// points the rules at that bank.
type bank uint8

func (b bank) other() bank { return 1 - b }

func (b bank) suffix() string { return [...]string{"_a", "_b"}[b] }

// StagedOverlay is an overlay on its way into the kernel.
type StagedOverlay struct {
	rules           *policy.Overlay
	bank            bank
	deny, allow     map[*family]*set
	portCap         *set
	allowsAddresses bool
	mirror          []netipx.IPRange
	unsent          []unsentRanges
}

type unsentRanges struct {
	set    *set
	ranges []netipx.IPRange
	sent   int
}

func (l *layout) overlayIn(b bank, rules *policy.Overlay) *StagedOverlay {
	o := &StagedOverlay{
		rules: rules, bank: b, deny: map[*family]*set{}, allow: map[*family]*set{},
		portCap: newRangeSet(l.inet, "port_cap"+b.suffix(), flowPort),
	}
	for _, f := range l.families {
		o.deny[f] = newRangeSet(l.inet, "deny_always"+f.suffix+b.suffix(), f.destination)
		o.allow[f] = newRangeSet(l.inet, "allow_always"+f.suffix+b.suffix(), f.destination)
	}
	return o
}

func (o *StagedOverlay) sets() []*set {
	sets := []*set{o.portCap}
	for f := range o.deny {
		sets = append(sets, o.deny[f], o.allow[f])
	}
	return sets
}

// Filled reports whether the overlay is ready for a Change or a Rebuild.
func (o *StagedOverlay) Filled() bool { return len(o.unsent) == 0 }

// Stage makes empty sets for an overlay, beside those in use. Call Fill until
// it is Filled. Nothing changes for any packet. Only the overlay that was staged
// last may be used.
func (t *Table) Stage(rules *policy.Overlay) (*StagedOverlay, error) {
	// We may not know which bank the last process left in use, but the kernel
	// does: it refuses to delete a set that a rule uses.
	t.staged = nil
	idle := bank(0)
	if t.overlay != nil {
		idle = t.overlay.bank.other()
	}
	o := t.overlayIn(idle, rules)
	err := t.emptyBank(o)
	if err != nil && t.overlay == nil {
		o = t.overlayIn(idle.other(), rules)
		err = t.emptyBank(o)
	}
	if err != nil {
		return nil, fmt.Errorf("staging the overlay: %w", err)
	}

	for _, f := range t.families {
		denied, allowed := f.only(rules.Deny.Ranges()), f.only(rules.Allow.Ranges())
		o.unsent = append(o.unsent, unsentRanges{set: o.deny[f], ranges: denied}, unsentRanges{set: o.allow[f], ranges: allowed})
		o.allowsAddresses = o.allowsAddresses || len(allowed) > 0
		if len(denied) <= maxMirroredRanges {
			o.mirror = append(o.mirror, denied...)
		}
	}
	o.unsent = slices.DeleteFunc(o.unsent, func(u unsentRanges) bool { return len(u.ranges) == 0 })
	t.staged = o
	return o, nil
}

func (t *Table) emptyBank(o *StagedOverlay) error {
	b := newBatch()
	b.AddTable(t.inet) // also wakes a table that someone made dormant
	present, err := t.listSets(t.inet)
	if err != nil {
		return err
	}
	for _, s := range o.sets() {
		if slices.Contains(present, s.Name) {
			b.DelSet(s.Set)
		}
		b.addSet(s.Set, nil)
	}
	b.addElements(o.portCap.Set, portElements(o.rules.PortCap))
	return t.send(b)
}

// Fill sends the next part of a staged overlay.
func (t *Table) Fill(o *StagedOverlay) error {
	if o != t.staged {
		return errSuperseded
	}
	if o.Filled() {
		return nil
	}
	next := &o.unsent[0]
	count := min(len(next.ranges), max(rangesPerFill, next.sent/fillDivisor), t.socket.sendBuffer/2/bytesPerRange)
	var elements []nftables.SetElement
	for _, addrs := range next.ranges[:count] {
		elements = appendRange(elements, addrs)
	}
	b := newBatch()
	b.addElements(next.set.Set, elements)
	if err := t.send(b); err != nil {
		return fmt.Errorf("staging the overlay: %w", err)
	}
	next.sent += count
	if next.ranges = next.ranges[count:]; len(next.ranges) == 0 {
		*next, o.unsent = unsentRanges{}, o.unsent[1:]
	}
	return nil
}

var errSuperseded = errors.New("the staged overlay is incomplete, or a rebuild has taken its place")
