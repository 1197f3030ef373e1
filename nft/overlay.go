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

// deniesComment is on the port cap's set, which every overlay has. Denied names are in no set, so
// nothing else could tell the next process that there were any.
const deniesComment = "the operator's rules deny something"

// HoldsDenials reports whether the kernel's table was written for operator's rules that deny something.
func (t *Table) HoldsDenials() (bool, error) {
	sets, err := t.listSets(t.inet)
	return slices.ContainsFunc(banks[:], func(bank string) bool { return sets[portCapStem+bank].comment == deniesComment }), err
}

// StagedOverlay is an overlay's sets, on their way into the kernel or in force there.
type StagedOverlay struct {
	rules *policy.Overlay

	portCap *set
	lists   []*overlaySet // for each family: the small deny files together, each large one, and allow.always
	parts   []listPart    // for the next overlay to take over

	allow           map[*family]*set
	allowsAddresses bool
	mirror          []netipx.IPRange

	outlined bool // dispatch drops the outline of a set
}

// planOverlay takes over the sets of the overlay in force that are worth it. It sends nothing.
// present lists the kernel's sets, so that the new sets can take the idle banks.
func (t *Table) planOverlay(scan *ScannedOverlay, present map[string]listedSet) *StagedOverlay {
	inIdleBank := func(stem string) string {
		if _, taken := present[stem+banks[0]]; taken {
			return stem + banks[1]
		}
		return stem + banks[0]
	}
	o := &StagedOverlay{rules: scan.rules, allow: map[*family]*set{}, portCap: newRangeSet(t.inet, inIdleBank(portCapStem), flowPort)}
	if scan.rules.Deny.Len() > 0 || len(scan.rules.PortCap) > 0 {
		o.portCap.Comment = deniesComment
	}
	for _, part := range scan.parts {
		if reused := t.overlay.setsWorthKeeping(part); reused != nil {
			part.sets = reused
		} else {
			part.sets = t.nameSets(part, inIdleBank)
		}
		o.parts = append(o.parts, part)
		for _, s := range part.sets {
			if o.named(s.Name) == nil && (s.count > 0 || !s.isFeed()) {
				o.lists = append(o.lists, s)
			}
			if !s.denies {
				o.allow[s.family], o.allowsAddresses = s.set, o.allowsAddresses || s.count > 0
			}
		}
	}
	small, _ := splitBySize(scan.rules.Deny)
	for _, f := range t.families {
		o.mirror = append(o.mirror, f.mirrorOf(small)...)
	}
	return o
}

// nameSets returns the sets for a part that the overlay in force lacks. That overlay may still
// have some of them, if only a feed's names or comments have changed, or only its later ranges.
func (t *Table) nameSets(part listPart, inIdleBank func(stem string) string) []*overlaySet {
	sets := part.sets
	if sets == nil {
		sets = t.scanPart(part, func() {})
	}
	for i, s := range sets {
		if !s.isFeed() {
			s.Name = inIdleBank(s.stem)
		} else if equal := t.overlay.named(s.Name); equal != nil {
			equal.source, equal.first, equal.rest = s.source, s.first, s.rest // so that the old file can be freed
			sets[i] = equal
		}
	}
	return sets
}

// setsWorthKeeping returns the sets that the overlay has for the very same files, or nil. Even
// a small set of allow.always is worth keeping, because every subject's rules name it.
func (o *StagedOverlay) setsWorthKeeping(part listPart) []*overlaySet {
	if o == nil {
		return nil
	}
	at := slices.IndexFunc(o.parts, part.same)
	if at < 0 || part.stem == denyStem && !o.parts[at].sets[0].isLarge() {
		return nil
	}
	return o.parts[at].sets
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
			w.add("deny.always", s.matches(), dropFor(DropDenyAlways))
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

// Stage is Scan and StageScanned in one step.
func (t *Table) Stage(rules *policy.Overlay) (*StagedOverlay, error) {
	return t.StageScanned(t.divide(rules))
}

// StageScanned makes the sets that an overlay needs beside those in use. Call Fill until
// it is Filled. Nothing changes for any packet. Only the overlay that was staged
// last may be used.
func (t *Table) StageScanned(scan *ScannedOverlay) (*StagedOverlay, error) {
	t.staged = nil
	present, err := t.deleteIdleSets()
	if err != nil {
		return nil, fmt.Errorf("staging the overlay: %w", err)
	}
	o := t.planOverlay(scan, present)
	b := newBatch()
	b.AddTable(t.inet) // also wakes a table that someone made dormant
	create := func(s *set) {
		if _, taken := present[s.Name]; taken {
			b.check(fmt.Errorf("rules use both banks of the set %s", s.Name))
		}
		b.addSet(s.Set, nil)
	}
	create(o.portCap)
	b.addElements(o.portCap.Set, portElements(scan.rules.PortCap))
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
