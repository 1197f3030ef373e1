package nft

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/google/nftables"
	"go4.org/netipx"

	"fastlet-egress/internal/policy"
)

// maxMirroredRanges is how many of the operator's ranges are repeated in each
// subject's deny set, where OpenSandbox's verify script looks for them. The
// shared set enforces them either way; a thousand would add seconds to a reload.
const maxMirroredRanges = 64

// The names of an overlay's sets start with these.
const (
	portCapStem = "port_cap"
	denyStem    = "deny_always"
	allowStem   = "allow_always"
	feedStem    = "deny_feed"
)

// banks end the names of all sets but the feeds'. A new overlay's set is filled in the idle bank, over
// as many transactions as it takes. One last transaction then points the rules at the new sets.
var banks = [2]string{"_a", "_b"}

// StagedOverlay is an overlay's sets, on their way into the kernel or in force there.
type StagedOverlay struct {
	rules *policy.Overlay

	portCap *set
	lists   []*overlaySet // for each family: the small deny files together, each large one, and allow.always
	empty   []*overlaySet // of feeds; they are not in the kernel, and only save the next overlay a pass over the feed

	allow           map[*family]*set
	allowsAddresses bool
	mirror          []netipx.IPRange

	outlined bool // dispatch drops the outline of a set
}

// planOverlay takes over the sets of the overlay in force that are worth it. It sends nothing.
// present lists the kernel's sets, so that the new sets can take the idle banks.
func (t *Table) planOverlay(rules *policy.Overlay, present map[string]listedSet) *StagedOverlay {
	inIdleBank := func(stem string) string {
		if _, taken := present[stem+banks[0]]; taken {
			return stem + banks[1]
		}
		return stem + banks[0]
	}
	o := &StagedOverlay{rules: rules, allow: map[*family]*set{}, portCap: newRangeSet(t.inet, inIdleBank(portCapStem), flowPort)}
	add := func(stem string, source policy.List, f *family, shape shape) *overlaySet {
		s := t.reusableSet(stem+f.suffix, source, shape)
		if s == nil {
			s = t.newOverlaySet(stem+f.suffix, stem != allowStem, source, f, shape)
			if !s.isFeed() {
				s.Name = inIdleBank(s.stem)
			} else if equal := t.overlay.named(s.Name); equal != nil {
				s, equal.source = equal, source // only the file's names or comments have changed
			}
		}
		if s.isFeed() && s.count == 0 {
			o.empty = append(o.empty, s)
		} else if o.named(s.Name) == nil {
			o.lists = append(o.lists, s)
		}
		return s
	}

	small, feeds := splitBySize(rules.Deny)
	for _, f := range t.families {
		add(denyStem, policy.JoinLists(small...), f, anyShape)
		for _, feed := range feeds {
			if feed.Size().Hosts > 0 {
				add(feedStem, feed, f, hostsShape)
			}
			if feed.Size().Ranges > 0 {
				add(feedStem, feed, f, rangesShape)
			}
		}
		allow := add(allowStem, rules.Allow, f, anyShape)
		o.allow[f], o.allowsAddresses = allow.set, o.allowsAddresses || allow.count > 0
		o.mirror = append(o.mirror, f.mirrorOf(small)...)
	}
	return o
}

// reusableSet returns the set that the overlay in force has for the very same files, or nil.
func (t *Table) reusableSet(stem string, source policy.List, shape shape) *overlaySet {
	if t.overlay == nil {
		return nil
	}
	for _, s := range slices.Concat(t.overlay.lists, t.overlay.empty) {
		if s.stem == stem && s.shape == shape && s.source.Same(source) && (s.isFeed() || s.isLarge()) {
			return s
		}
	}
	return nil
}

// splitBySize leaves out the files without addresses.
func splitBySize(list policy.List) (small, large []policy.List) {
	for _, file := range list.Files() {
		if size := file.Size(); size.Large() {
			large = append(large, file)
		} else if size.Hosts+size.Ranges > 0 {
			small = append(small, file)
		}
	}
	return small, large
}

// mirrorOf returns the ranges of all files if they are few, or else those of the first, which is deny.always.
func (f *family) mirrorOf(files []policy.List) []netipx.IPRange {
	for _, list := range []policy.List{policy.JoinLists(files...), policy.JoinLists(files[:min(len(files), 1)]...)} {
		if ranges := f.only(list.Ranges()); len(ranges) <= maxMirroredRanges {
			return ranges
		}
	}
	return nil
}

// find returns nil if no set matches. A nil overlay has no sets.
func (o *StagedOverlay) find(matches func(*overlaySet) bool) *overlaySet {
	if o == nil {
		return nil
	}
	if at := slices.IndexFunc(o.lists, matches); at >= 0 {
		return o.lists[at]
	}
	return nil
}

func (o *StagedOverlay) named(name string) *overlaySet {
	return o.find(func(s *overlaySet) bool { return s.Name == name })
}

func (o *StagedOverlay) uses(name string) bool {
	return o != nil && (o.portCap.Name == name || o.named(name) != nil)
}

func (o *StagedOverlay) sets() []*set {
	sets := []*set{o.portCap}
	for _, s := range o.lists {
		sets = append(sets, s.set)
	}
	return sets
}

// writeDenies adds the rules of deny.always and its feeds to dispatch.
func (o *StagedOverlay) writeDenies(w chainWriter) {
	for _, s := range o.lists {
		if s.denies {
			w.add("deny.always", s.has(), dropFor(DropDenyAlways))
		}
	}
	for _, s := range o.lists {
		if s.needsOutline() {
			// This is never a reject: the flow may well be allowed, and its client tries again.
			w.add("until a damaged set is filled again", s.inOutline(w.batch), drop)
		}
	}
}

func (o *StagedOverlay) firstIncomplete() *overlaySet {
	return o.find(func(s *overlaySet) bool { return !s.complete })
}

// Filled reports whether the overlay is ready for a Change.
func (o *StagedOverlay) Filled() bool { return o.firstIncomplete() == nil }

var errSuperseded = errors.New("the staged overlay is incomplete, or a rebuild has taken its place")

// Stage makes the sets that an overlay needs beside those in use. Call Fill until
// it is Filled. Nothing changes for any packet. Only the overlay that was staged
// last may be used.
func (t *Table) Stage(rules *policy.Overlay) (*StagedOverlay, error) {
	t.staged = nil
	present, err := t.deleteIdleSets()
	if err != nil {
		return nil, fmt.Errorf("staging the overlay: %w", err)
	}
	o := t.planOverlay(rules, present)
	b := newBatch()
	b.AddTable(t.inet) // also wakes a table that someone made dormant
	create := func(s *set) {
		if _, taken := present[s.Name]; taken {
			b.check(fmt.Errorf("rules use both banks of the set %s", s.Name))
		}
		b.addSet(s.Set, nil)
	}
	create(o.portCap)
	b.addElements(o.portCap.Set, portElements(rules.PortCap))
	for _, s := range o.lists {
		_, exists := present[s.Name]
		switch {
		case t.overlay.named(s.Name) == s:
		case exists && s.isFeed():
			s.complete = t.holdsSamples(s) // an earlier process has left it
		default:
			create(s.set)
		}
	}
	if err := t.send(b); err != nil {
		return nil, fmt.Errorf("staging the overlay: %w", err)
	}
	t.staged = o
	return o, nil
}

// deleteIdleSets deletes what an abandoned reload has left, and returns the sets that remain.
func (t *Table) deleteIdleSets() (present map[string]listedSet, err error) {
	present, err = t.listSets(t.inet)
	for name := range present {
		if !t.mayBeIdle(name, present) {
			continue
		}
		// After a start we do not know which sets the rules use, but the kernel
		// does: it refuses to delete those.
		b := newBatch()
		b.DelSet(&nftables.Set{Table: t.inet, Name: name})
		if t.send(b) == nil {
			delete(present, name)
		}
	}
	return present, err
}

func (t *Table) mayBeIdle(name string, present map[string]listedSet) bool {
	isOverlays := slices.ContainsFunc([]string{portCapStem, denyStem, allowStem, feedStem}, func(stem string) bool { return strings.HasPrefix(name, stem+"_") })
	if !isOverlays || t.overlay.uses(name) {
		return false
	}
	for i, bank := range banks {
		// A refusal takes the kernel tens of milliseconds, so leave a set alone while the other bank is free.
		if stem, inBank := strings.CutSuffix(name, bank); inBank && t.overlay == nil {
			_, bothTaken := present[stem+banks[1-i]]
			return bothTaken
		}
	}
	return true
}

// Fill sends the next part of a staged overlay.
func (t *Table) Fill(o *StagedOverlay) error {
	if o != t.staged {
		return errSuperseded
	}
	if o.Filled() {
		return nil
	}
	err := t.fillStep(o.firstIncomplete())
	if err != nil {
		t.abandonStaged()
	}
	return err
}

// abandonStaged frees the sets of a reload that has failed, because nothing is charged for them any more.
func (t *Table) abandonStaged() {
	t.staged = nil
	_, _ = t.deleteIdleSets() // the next Stage or Rebuild tries again
}

// Refilling reports whether the last Rebuild has left large sets to be filled or checked.
func (t *Table) Refilling() bool {
	return t.overlay != nil && (t.overlay.outlined || t.nextToRefill() != nil)
}

func (t *Table) nextToRefill() *overlaySet {
	if s := t.overlay.firstIncomplete(); s != nil {
		return s
	}
	return t.overlay.find(func(s *overlaySet) bool { return s.unsent.IsValid() })
}

// Refill does the next step of what Refilling reports. Other calls may come between
// two steps. After an error the caller has to Rebuild.
func (t *Table) Refill() error {
	if o := t.overlay; o != nil && o.outlined && o.Filled() {
		b := newBatch()
		flushChain(chainDispatch).encode(b, t.layout)
		writeDispatch{overlay: o}.encode(b, t.layout)
		err := t.send(b)
		o.outlined = err != nil
		return err
	}
	s := t.nextToRefill()
	if s == nil {
		return nil
	}
	err := t.fillStep(s)
	if err != nil {
		t.damage.note(s.Name)
	}
	return err
}
