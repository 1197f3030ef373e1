package nft

import (
	"maps"
	"slices"
	"strings"

	"github.com/google/nftables"
	"golang.org/x/sys/unix"

	"fastlet-egress/internal/policy"
)

// rebuildMethod is how much of the present tables a rebuild relies on.
type rebuildMethod int

const (
	keepSubjects  rebuildMethod = iota // a subject's undamaged chain serves until it is written again
	closeSubjects                      // only the base chains, the counters and the large sets stay
	replaceTables                      // nothing stays, which loses a few packets
)

// A small ruleset is installed in one transaction. A larger one is cut into batches of about these sizes.
const (
	// firstBatchBytes is small, because damage is open until the first batch is committed.
	firstBatchBytes = 256 << 10
	laterBatchBytes = 2 << 20

	// leaseBatchBytes holds 400,000 leases. Any beyond that are missing until the next batch.
	leaseBatchBytes = 16 << 20

	// leasesPerWrite bounds the garbage of encoding them.
	leasesPerWrite = 2048
)

// upstreamTables are what OpenSandbox's egress leaves behind, beside the table
// whose name we share. They redirect to ports on which nothing listens any more.
var upstreamTables = []string{"opensandbox_gateway_dns", "opensandbox_gateway_mitm"}

// installation is one attempt to write the whole ruleset. After each of its
// batches, nothing passes that both the old and the new rules forbid.
type installation struct {
	*transaction
	method rebuildMethod
	damage damage
	chains []fixedChain

	found        map[*nftables.Table]listing // what is in the kernel, and has been neither deleted nor taken over
	kept         map[string]bool             // the subjects' chains that serve until their turn
	keptMaps     map[string]bool             // the verdict maps that stay
	subjects     []writeSubject
	fingerprints []nftables.SetElement
	flushed      []*overlaySet // small sets that kept chains use, and that the first batch empties

	committed bool // at least one batch
}

func (t *Table) install(method rebuildMethod, state Change, damage damage) error {
	previous := t.model
	t.model, t.staged = newModel(), nil
	in := &installation{
		transaction: t.begin(), method: method, damage: damage,
		found: map[*nftables.Table]listing{}, kept: map[string]bool{}, keptMaps: map[string]bool{},
	}
	in.chains = append(t.fixedChains(), regularChain(t.inet, chainDispatch, func(chainWriter) {}))
	in.plan(state)

	err := in.run(state)
	if err != nil && !in.committed {
		t.model = previous
	}
	return err
}

func (in *installation) run(state Change) error {
	if err := in.inspect(state.Put); err != nil {
		return err
	}
	in.clear()
	in.writeShared()
	if err := in.refillFlushed(); err != nil {
		return err
	}
	if err := in.writeLeases(state.Grant); err != nil {
		return err
	}
	for _, subject := range in.subjects {
		if err := in.sendIfOver(laterBatchBytes); err != nil {
			return err
		}
		in.writeSubject(subject)
	}
	// The fingerprints come last, so that after a crash they never claim more than was written.
	in.batch.FlushSet(in.revisions.Set)
	in.batch.addElements(in.revisions.Set, in.fingerprints)
	in.deleteLeftovers()
	return in.sendIfOver(0)
}

// plan builds the new model. It takes from the transaction what has to wait for a later batch.
func (in *installation) plan(state Change) {
	in.overlay = state.Overlay
	in.additions = append(in.additions, writeDispatch{overlay: state.Overlay})
	in.apply(Change{Topology: state.Topology, Put: state.Put})
	in.additions = slices.DeleteFunc(in.additions, func(op operation) bool {
		subject, isSubject := op.(writeSubject)
		if isSubject {
			in.subjects = append(in.subjects, subject)
		}
		return isSubject
	})
	for e := range in.before.members {
		if e.set == in.revisions.Set {
			in.fingerprints = append(in.fingerprints, e.encode())
			delete(in.before.members, e)
		}
	}
}

// inspect lists the tables, and decides which verdict maps and subjects' chains to keep.
func (in *installation) inspect(subjects []Subject) (err error) {
	if in.method == replaceTables {
		return nil
	}
	for _, table := range in.tables() {
		if in.found[table], err = in.list(table); err != nil {
			return err
		}
	}
	if in.method != keepSubjects {
		return nil
	}
	if in.zones != nil {
		if _, err := in.keepMap(in.zones); err != nil {
			return err
		}
	}
	jumps, err := in.keepMap(in.Table.subjects)
	touched := slices.Sorted(maps.Keys(in.damage.touched))
	for _, s := range subjects {
		r := in.installed[s.UID]
		// Two UIDs may have swapped names since the last process, so the chain must be the one that serves this address.
		isItsOwn := slices.ContainsFunc(r.elements, func(e element) bool { return e.set == in.Table.subjects.Set && jumps[e.key] == e.jump })
		at, _ := slices.BinarySearch(touched, r.setPrefix)
		isDamaged := in.damage.touched[r.chain] || at < len(touched) && strings.HasPrefix(touched[at], r.setPrefix)
		if s.Policy != nil && isItsOwn && !isDamaged {
			in.kept[r.chain] = true
		}
	}
	// A subject whose chain is not kept is closed until its turn, so those come first.
	var closed, kept []writeSubject
	for _, subject := range in.subjects {
		if in.kept[subject.chain] {
			kept = append(kept, subject)
		} else {
			closed = append(closed, subject)
		}
	}
	in.subjects = slices.Concat(closed, kept)
	return err
}

// keepMap deletes the elements of a verdict map that no subject wants, and returns all that it found.
// The map itself stays if it can, because a deleted one is empty at once, even for a packet that is still
// running the old rules. That packet would be dropped, or meet conntrack in the wrong zone and be reset as a stray.
func (in *installation) keepMap(verdicts *set) (jumps map[string]string, err error) {
	jumps, err = in.listJumps(verdicts)
	var wanted []element
	var unwanted []nftables.SetElement
	for key, chain := range jumps {
		found := element{set: verdicts.Set, key: key, jump: chain}
		switch {
		case in.members[found] > 0:
			wanted = append(wanted, found)
		case len(key) != int(verdicts.KeyType.Bytes): // a catch-all element, or a map of another type
			return jumps, err
		case in.chainTaken[chain]: // a packet could follow a new element into another subject's old rules
			return jumps, err
		default:
			unwanted = append(unwanted, found.encode())
		}
	}
	for _, e := range wanted {
		delete(in.before.members, e) // so that it is not added again
	}
	in.batch.deleteElements(verdicts.Set, unwanted)
	in.keptMaps[verdicts.Name] = true
	return jumps, err
}

// clear empties every chain that is not kept. Our fixed chains themselves stay, because
// packets are lost while a base chain is created again.
func (in *installation) clear() {
	b := in.batch
	in.deleteBareFallbacks(b)
	if in.Scope != ScopeSidecar {
		for _, name := range upstreamTables {
			deleteIfPresent(b, &nftables.Table{Family: nftables.TableFamilyINet, Name: name})
		}
	}
	for _, table := range in.tables() {
		if in.method == replaceTables {
			deleteIfPresent(b, table)
		}
		b.AddTable(table)
		for name := range in.found[table].chains {
			if table != in.inet || !in.kept[name] {
				b.FlushChain(&nftables.Chain{Table: table, Name: name})
			}
		}
	}
	for _, table := range in.tables() {
		for name, found := range in.found[table].sets {
			if !in.keepsSet(table, name, found) {
				in.deleteSet(table, name)
			}
		}
		for name, found := range in.found[table].chains {
			wanted := slices.IndexFunc(in.chains, func(c fixedChain) bool { return c.Table == table && c.Name == name })
			if wanted >= 0 && found != describeChain(in.chains[wanted].Chain) || wanted < 0 && found.isBase() {
				b.DelChain(&nftables.Chain{Table: table, Name: name})
				delete(in.found[table].chains, name)
			}
		}
	}
}

// keepsSet reports whether a set outlasts clear. Those are the conntrack counts, the large sets of
// the overlay, the fingerprints, the kept maps, and whatever a kept chain may use. The other shared sets are created again.
func (in *installation) keepsSet(table *nftables.Table, name string, found listedSet) bool {
	if in.method == keepSubjects && in.keepsCounts(table, name, found.comment) && !in.damage.touched[name] {
		return true
	}
	if table != in.inet {
		return false
	}
	if s := in.overlay.named(name); s != nil {
		return in.isIntact(s) || !s.denies && len(in.kept) > 0
	}
	if in.keptMaps[name] {
		return true
	}
	if name == in.revisions.Name {
		return in.method == keepSubjects
	}
	at := slices.IndexFunc(in.sets, func(s *set) bool { return s.Table == table && s.Name == name })
	isRecreated := name == in.overlay.portCap.Name || at >= 0 && !slices.Contains(slices.Collect(maps.Values(in.Table.leases)), in.sets[at])
	return len(in.kept) > 0 && !isRecreated
}

// isIntact reports whether a set is large, and has no element that is not ours. It may still lack some.
func (in *installation) isIntact(s *overlaySet) bool {
	// An unseen element in a deny set opens nothing.
	return s.isLarge() && !in.damage.touched[s.Name] && (s.denies || !in.damage.unseen)
}

func (in *installation) deleteSet(table *nftables.Table, name string) {
	if _, exists := in.found[table].sets[name]; exists {
		in.batch.DelSet(&nftables.Set{Table: table, Name: name})
		delete(in.found[table].sets, name)
	}
}

// takeSet creates a set, or takes over the one of that name. It reports whether there was one.
func (in *installation) takeSet(s *set) (existed bool) {
	_, existed = in.found[s.Table].sets[s.Name]
	delete(in.found[s.Table].sets, s.Name)
	in.batch.addSet(s.Set, nil) // the kernel refuses this if the set there is of another type
	return existed
}

// writeShared writes everything but the leases and the subjects' own chains and sets.
func (in *installation) writeShared() {
	b := in.batch
	for _, s := range in.sets {
		in.takeSet(s)
	}
	for f, servers := range in.doh {
		b.addElements(servers.Set, f.rangeElements(in.DoHServers.Ranges()))
	}
	for _, s := range in.ranges {
		b.addElements(s.Set, s.elements)
	}
	b.addSet(in.overlay.portCap.Set, portElements(in.overlay.rules.PortCap))
	for _, s := range in.overlay.lists {
		in.writeOverlaySet(s)
	}
	in.overlay.outlined = in.overlay.find((*overlaySet).needsOutline) != nil

	for _, counter := range in.counters() {
		counter.Packets = in.drops.lastValue(counter) // ignored where the counter exists
		b.AddObj(counter)
	}
	for _, chain := range in.chains {
		b.AddChain(chain.Chain)
		delete(in.found[chain.Table].chains, chain.Name)
	}
	for _, chain := range in.chains {
		chain.fill(chainWriter{b, chain.Chain})
	}
	for _, subject := range in.installed {
		delete(in.found[in.inet].chains, subject.zone.name)
	}
	in.encode()
}

func (in *installation) writeOverlaySet(s *overlaySet) {
	existed := in.takeSet(s.set)
	switch {
	case !existed:
		s.markEmpty()
	case !s.isLarge() && in.holdsExactly(s.whole()):
	case !in.isIntact(s):
		in.batch.FlushSet(s.Set)
		s.markEmpty()
		if !s.isLarge() {
			in.flushed = append(in.flushed, s)
		}
		return
	case s.complete && !in.holdsSamples(s):
		s.markEmpty()
	case in.damage.unseen:
		s.sendAgain()
	}
	if !s.isLarge() {
		s.writeNext(in.batch, s.count)
	}
}

// refillFlushed fills sets in a later batch than the one that empties them, for the reason given at
// newRangeSet. Only a damaged set of allow.always comes here, so the gap opens nothing.
func (in *installation) refillFlushed() error {
	if len(in.flushed) == 0 {
		return nil
	}
	if err := in.sendIfOver(0); err != nil {
		return err
	}
	for _, s := range in.flushed {
		s.writeNext(in.batch, s.count)
	}
	return in.sendIfOver(0)
}

// writeLeases flushes and refills the lease sets in one batch, so that no lease is missing in between.
func (in *installation) writeLeases(leases []LeaseElement) error {
	if len(leases) > 4*leasesPerWrite {
		if err := in.sendIfOver(0); err != nil { // what closes must not wait for so many
			return err
		}
	}
	(&leaseEdits{dropAll: true}).write(in.batch, in.layout)
	for _, denying := range []bool{true, false} {
		for chunk := range slices.Chunk(leases, leasesPerWrite) {
			var edits leaseEdits
			for _, lease := range chunk {
				if (lease.Kind == policy.DenyAddress) == denying {
					lease.Held = false
					edits.grant = append(edits.grant, lease)
				}
			}
			if !denying && in.batch.size() > min(leaseBatchBytes, in.socket.sendBuffer/2) {
				if err := in.sendIfOver(0); err != nil {
					return err
				}
			}
			edits.write(in.batch, in.layout)
		}
	}
	return nil
}

func (in *installation) writeSubject(subject writeSubject) {
	if in.kept[subject.chain] {
		flushChain(subject.chain).encode(in.batch, in.layout)
	}
	delete(in.found[in.inet].chains, subject.chain)
	var missing []filledSet
	for _, s := range subject.sets {
		if in.isAsWanted(s) {
			delete(in.found[in.inet].sets, s.Name)
		} else {
			in.deleteSet(in.inet, s.Name)
			missing = append(missing, s)
		}
	}
	subject.sets = missing
	subject.encode(in.batch, in.layout)
}

// isAsWanted reports whether a subject's set can stay. To create a set, the kernel walks
// the list of all sets several times, so listing a small set is quicker.
func (in *installation) isAsWanted(s filledSet) bool {
	found := in.found[in.inet].sets[s.Name]
	return found.flags == unix.NFT_SET_INTERVAL && len(s.elements) <= elementsPerMessage && in.holdsExactly(s)
}

func (in *installation) deleteLeftovers() {
	for table, found := range in.found {
		for name := range found.sets {
			in.deleteSet(table, name)
		}
		for name := range found.chains {
			in.batch.DelChain(&nftables.Chain{Table: table, Name: name})
		}
		for _, object := range found.objects {
			if object.Type != nftables.ObjTypeCounter || !slices.Contains(in.reasons, DropReason(object.Name)) {
				in.batch.DeleteObject(object)
			}
		}
	}
}

// sendIfOver commits the batch if it has more bytes than the limit, and begins the next.
func (in *installation) sendIfOver(limit int) error {
	if !in.committed {
		limit = min(limit, firstBatchBytes)
	}
	if in.batch.size() <= min(limit, in.socket.sendBuffer/4) {
		return in.batch.err
	}
	err := in.send(in.batch)
	in.batch, in.committed = newBatch(), in.committed || err == nil
	return err
}
