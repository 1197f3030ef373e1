package nft

import (
	"bytes"
	"slices"

	"github.com/google/nftables"
)

// chainInputs is all that a subject's rules are rendered from. The content of its sets
// also depends on the overlay's mirror.
type chainInputs struct {
	subject                      Subject // without what goes only into set elements
	allowV4, allowV6             *set
	allowsAddresses, allowsNames bool
}

func inputsOf(s Subject, overlay *StagedOverlay) chainInputs {
	if s.Policy == nil {
		return chainInputs{}
	}
	return chainInputs{
		subject: Subject{Policy: s.Policy, Proxied: s.Proxied, Generation: s.Generation, oldPortBlocks: s.oldPortBlocks},
		allowV4: overlay.allow[ipv4], allowV6: overlay.allow[ipv6],
		allowsAddresses: overlay.allowsAddresses, allowsNames: overlay.rules.Allow.HasNames(),
	}
}

// editRanges takes some whole ranges out of an interval set, and puts others in.
type editRanges struct {
	set            *nftables.Set
	deleted, added []nftables.SetElement
}

func (op editRanges) encode(b *batch, _ *layout) {
	b.deleteElements(op.set, op.deleted)
	b.addElements(op.set, op.added)
}

// editsInPlace returns the operations that turn one rendering into the next without writing a rule
// or a set again, which at a reload would hold up the writer for every subject. It reports false if there are none such.
//
// A packet under the old rules may see the edits. That opens nothing, because only the
// mirror has changed, and dispatch has already judged the packet by the old deny.always.
func editsInPlace(old, next *rendering) (edits []operation, possible bool) {
	if old.inputs != next.inputs {
		return nil, false
	}
	for i, s := range next.sets {
		if s.equal(old.sets[i]) {
			continue
		}
		before, after := rangesIn(old.sets[i].elements), rangesIn(s.elements)
		deleted, added := before.without(after), after.without(before)
		if slices.ContainsFunc(deleted, added.touches) {
			return nil, false // see newRangeSet
		}
		edits = append(edits, editRanges{s.Set, slices.Concat(deleted...), slices.Concat(added...)})
	}
	return edits, true
}

// elementRange is a range's start element and, unless the range reaches the last address, its end element.
type elementRange = []nftables.SetElement

// elementRanges are sorted and disjoint.
type elementRanges []elementRange

func rangesIn(elements []nftables.SetElement) elementRanges {
	return slices.Collect(slices.Chunk(elements, 2))
}

func (ranges elementRanges) without(others elementRanges) elementRanges {
	byStart := func(a, b elementRange) int { return bytes.Compare(a[0].Key, b[0].Key) }
	return slices.DeleteFunc(slices.Clone(ranges), func(r elementRange) bool {
		at, found := slices.BinarySearchFunc(others, r, byStart)
		return found && slices.EqualFunc(r, others[at], sameElement)
	})
}

func (ranges elementRanges) touches(other elementRange) bool {
	endsBefore := func(a, b elementRange) bool { return len(a) == 2 && bytes.Compare(a[1].Key, b[0].Key) < 0 }
	return slices.ContainsFunc(ranges, func(r elementRange) bool { return !endsBefore(r, other) && !endsBefore(other, r) })
}
