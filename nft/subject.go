package nft

import (
	"net/netip"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"go4.org/netipx"
	"golang.org/x/sys/unix"

	"fastlet-egress/internal/policy"
)

const (
	// maxInlineRanges is the longest list of ranges that is written as rules. A longer list gets a set.
	maxInlineRanges = 4

	// subjectsWithSets is how many subjects get a deny set and an allow set whatever
	// is in them, as OpenSandbox's scripts expect. The kernel finds a set by walking a
	// list, so if every subject had sets, a rebuild would take quadratic time.
	subjectsWithSets = 512
)

// naming is what a subject keeps for as long as it is installed.
type naming struct {
	chain, setPrefix string
	inlineRanges     bool // it has sets only for long lists
}

// rendering is everything that one subject puts in the table.
type rendering struct {
	naming
	addr       netip.Addr
	generation Generation // zero unless it is active
	zone       zoneChain
	inputs     chainInputs

	sets     []filledSet
	rules    []pendingRule
	elements []element // of shared sets
}

type filledSet struct {
	*set
	elements []nftables.SetElement
}

func (s filledSet) equal(other filledSet) bool {
	return s.Name == other.Name && slices.EqualFunc(s.elements, other.elements, sameElement)
}

func sameElement(a, b nftables.SetElement) bool {
	return a.IntervalEnd == b.IntervalEnd && slices.Equal(a.Key, b.Key)
}

type pendingRule struct {
	comment string
	clause  clause
}

// element is a member of a shared set. Subjects may have one in common.
type element struct {
	set           *nftables.Set
	key           string
	jump, comment string
}

func member(s *set, key ...[]byte) element { return element{set: s.Set, key: string(joinKey(key...))} }

func (e element) encode() nftables.SetElement {
	encoded := nftables.SetElement{Key: []byte(e.key), Comment: e.comment}
	if e.jump != "" {
		encoded.VerdictData = &expr.Verdict{Kind: expr.VerdictJump, Chain: e.jump}
	}
	return encoded
}

func (r *rendering) rule(comment string, parts ...clause) {
	r.rules = append(r.rules, pendingRule{comment, slices.Concat(parts...)})
}

func (r *rendering) ownSet(s *set, elements []nftables.SetElement) *set {
	r.sets = append(r.sets, filledSet{s, elements})
	return s
}

func (l *layout) render(s Subject, names naming, overlay *StagedOverlay) *rendering {
	revision := member(l.revisions, s.Addr.AsSlice())
	revision.comment = s.Fingerprint
	r := &rendering{naming: names, addr: s.Addr, inputs: inputsOf(s, overlay), elements: append(l.profile.memberships(s, names.chain), revision)}
	l.renderZone(r, s)
	if s.Policy == nil {
		r.rule("denying", dropFor(DropInactive))
	} else {
		r.generation, r.elements = s.Generation, append(r.elements, l.admission(s.Addr, s.Generation))
		l.renderPolicy(r, s, overlay)
	}
	return r
}

func (l *layout) admission(source netip.Addr, generation Generation) element {
	return member(l.admitted, l.keyOf(source, generation.key())...)
}

func (l *layout) jump(chain string, key []byte) element {
	jump := member(l.subjects, key)
	jump.jump = chain
	return jump
}

// renderPolicy follows policy.Evaluator.Flow, from allow.always on.
func (l *layout) renderPolicy(r *rendering, s Subject, overlay *StagedOverlay) {
	plan := s.Policy.Addresses()
	admit := slices.Concat(setGeneration(s.Generation), goTo(chainAdmit))
	// A flow without a generation in its mark is judged at each packet, so it ends when its lease does.
	admitWhileItLasts := func(comment string, match clause) {
		if s.Policy.ExactLeases() {
			r.rule("judged at each packet", protocol.isNot(unix.IPPROTO_TCP), match, goTo(chainAdmit))
		}
		r.rule(comment, match, admit)
	}
	admitLeased := func(comment string, kind policy.LeaseKind, f *family) {
		admitWhileItLasts(comment, l.leased(kind, f))
		if s.Policy.ExactLeases() {
			r.rule("TCP outlasts the TTL", isTCP, l.leased(kind.ForTCP(), f), admit)
		}
	}

	for _, f := range l.families {
		if overlay.allowsAddresses {
			r.rule("allow.always", overlay.allow[f].has(), admit)
		}
		if overlay.rules.Allow.HasNames() {
			admitLeased("a name in allow.always", policy.OpenAlways, f)
		}
	}
	l.renderPorts(r, plan.PortDenies, dropFor(DropPortDeny))
	l.renderPorts(r, plan.Holes, admit)
	if !r.inlineRanges {
		plan.Deny = mergeRanges(plan.Deny, overlay.mirror)
	}
	for _, f := range l.families {
		for _, denied := range l.matchRanges(r, "deny", f, plan.Deny) {
			r.rule("", denied, dropFor(DropDenySet))
		}
	}
	if s.Proxied {
		r.rule("the proxy judges the rest of TCP", isRedirected, isTCP, packetPort.is(be16(l.ProxyPort)...), goTo(chainAdmit))
	}
	for _, f := range l.families {
		if s.Policy.ExactLeases() {
			r.rule("an address of a denied name", l.leased(policy.DenyAddress, f), dropFor(DropDenySet))
		}
		for _, allowed := range l.matchRanges(r, "allow", f, plan.Allow) {
			admitWhileItLasts("", allowed)
		}
	}
	if s.Policy.DefaultAllow() {
		admitWhileItLasts("default allow", nil)
		return
	}
	l.renderPorts(r, plan.PortAllows, admit)
	blocks := max(s.Policy.LeasePortBlocks(), s.oldPortBlocks)
	for _, f := range l.families {
		admitLeased("", policy.OpenAll, f)
		r.rule(graceComment, wasAdmitted, l.leased(policy.GraceForOpenFlows, f), accept)
		// Every commit of rules makes the kernel validate the rules of all subjects, so leave out what cannot match.
		for block := range blocks {
			r.rule("", isTCP, l.leases[leaseSetKey{policy.OpenPort, block, f}].has(), admit)
			r.rule(graceComment, isTCP, wasAdmitted, l.leases[leaseSetKey{policy.GraceOnPort, block, f}].has(), accept)
		}
	}
	r.rule("", dropFor(DropDefault))
}

// matchRanges returns one clause for each rule that it takes to match the family's ranges.
func (l *layout) matchRanges(r *rendering, name string, f *family, ranges []netipx.IPRange) (matches []clause) {
	ranges = f.only(slices.Values(ranges))
	if !r.inlineRanges || len(ranges) > maxInlineRanges {
		own := newRangeSet(l.inet, r.setPrefix+name+f.suffix, f.destination)
		return []clause{r.ownSet(own, f.rangeElements(slices.Values(ranges))).has()}
	}
	for _, addrs := range ranges {
		matches = append(matches, f.goesTo(addrs))
	}
	return matches
}

func mergeRanges(lists ...[]netipx.IPRange) []netipx.IPRange {
	var union netipx.IPSetBuilder
	for _, addrs := range slices.Concat(lists...) {
		union.AddRange(addrs)
	}
	merged, _ := union.IPSet() // fails only for invalid ranges
	return merged.Ranges()
}
