package nft

import (
	"slices"

	"fastlet-egress/internal/policy"
)

// ScannedOverlay is an overlay, divided into the sets that it needs. It serves one call of StageScanned.
type ScannedOverlay struct {
	rules *policy.Overlay
	parts []listPart
}

// listPart is the addresses of one family and shape in some of the operator's files.
type listPart struct {
	stem   string
	source policy.List
	family *family
	shape  shape

	sets []*overlaySet // at least one, or nil if the part has not been scanned
}

func (p listPart) same(other listPart) bool {
	return p.stem == other.stem && p.family == other.family && p.shape == other.shape && p.source.Same(other.source)
}

// Scan does the slow part of staging: it goes through the addresses of the files that the overlay in force
// lacks. It calls pause after each millisecond or so of work. Any goroutine may call it.
func (t *Table) Scan(rules, inForce *policy.Overlay, pause func()) *ScannedOverlay {
	scan, known := t.divide(rules), t.divide(inForce)
	for i, part := range scan.parts {
		if !slices.ContainsFunc(known.parts, part.same) {
			scan.parts[i].sets = t.scanPart(part, pause)
		}
	}
	return scan
}

// divide lists an overlay's parts, and scans none.
func (l *layout) divide(rules *policy.Overlay) *ScannedOverlay {
	scan := &ScannedOverlay{rules: rules}
	small, feeds := splitBySize(rules.Deny)
	for _, f := range l.families {
		add := func(stem string, source policy.List, shape shape) {
			scan.parts = append(scan.parts, listPart{stem: stem, source: source, family: f, shape: shape})
		}
		add(denyStem, policy.JoinLists(small...), anyShape)
		for _, feed := range feeds {
			if feed.Size().Hosts > 0 {
				add(feedStem, feed, hostsShape)
			}
			if feed.Size().Ranges > 0 {
				add(feedStem, feed, rangesShape)
			}
		}
		add(allowStem, rules.Allow, anyShape)
	}
	return scan
}

func (l *layout) scanPart(part listPart, pause func()) (sets []*overlaySet) {
	for first := part.family.everywhere.From(); first.IsValid(); {
		s := l.newOverlaySet(part.stem, part.source, part.shape, first, pause)
		sets, first = append(sets, s), s.rest
	}
	return sets
}
