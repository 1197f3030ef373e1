package nft

import (
	"errors"
	"fmt"
	"slices"

	"github.com/google/nftables"
	"golang.org/x/sys/unix"

	"fastlet-egress/internal/policy"
)

// upstreamTables are what OpenSandbox's egress leaves behind, beside the table
// whose name we share. They redirect to ports on which nothing listens any more.
var upstreamTables = []string{"opensandbox_gateway_dns", "opensandbox_gateway_mitm"}

// noOverlayYet stands for the operator's rules in the closed table.
var noOverlayYet = &policy.Overlay{}

// EnsureClosed installs the table with no subjects, unless a table of ours is
// there already. It reports whether one was.
func (t *Table) EnsureClosed() (existed bool, err error) {
	sets, err := t.listSets(t.inet)
	if err != nil || slices.Contains(sets, t.revisions.Name) {
		return err == nil, err
	}
	return false, t.Rebuild(noOverlayYet, Change{})
}

// Rebuild makes the tables hold the overlay and what state puts and grants, and
// nothing else, whatever they held before. It works in place, so no allowed
// packet is lost. It replaces the tables only if that fails.
func (t *Table) Rebuild(overlay *policy.Overlay, state Change) error {
	inPlace := t.stageAndRebuild(overlay, state)
	if inPlace == nil || errors.Is(inPlace, unix.EMSGSIZE) {
		return inPlace
	}
	if err := t.replaceWithClosed(); err != nil {
		return errors.Join(inPlace, err)
	}
	return t.stageAndRebuild(overlay, state)
}

func (t *Table) stageAndRebuild(overlay *policy.Overlay, state Change) (err error) {
	state.Overlay, err = t.Stage(overlay)
	for err == nil && !state.Overlay.Filled() {
		err = t.Fill(state.Overlay)
	}
	if err != nil {
		return err
	}
	return t.install(state, func(b *batch, wanted []fixedChain) {
		for _, table := range t.tables() {
			b.check(t.strip(b, table, wanted, state.Overlay))
		}
	})
}

func (t *Table) replaceWithClosed() error {
	empty := t.overlayIn(0, &policy.Overlay{})
	t.staged = empty
	return t.install(Change{Overlay: empty}, func(b *batch, _ []fixedChain) {
		for _, table := range t.tables() {
			deleteIfPresent(b, table)
			b.AddTable(table)
		}
		for _, s := range empty.sets() {
			b.addSet(s.Set, nil)
		}
	})
}

// Delete removes the tables, which opens everything. It returns those that were there.
func (t *Table) Delete() (deleted []string, err error) {
	b := newBatch()
	for _, table := range t.tables() {
		err := t.socket.ask(listRequest(unix.NFT_MSG_GETTABLE, table), nil)
		if errors.Is(err, unix.ENOENT) {
			continue
		}
		b.check(err)
		b.DelTable(table)
		family := "inet"
		if table == t.bridge {
			family = "bridge"
		}
		deleted = append(deleted, family+" "+table.Name)
	}
	t.model = newModel()
	return deleted, t.send(b)
}

func deleteIfPresent(b *batch, table *nftables.Table) {
	b.AddTable(table)
	b.DelTable(table)
}

// install commits the whole ruleset, after makeRoom has cleared the way.
func (t *Table) install(state Change, makeRoom func(*batch, []fixedChain)) error {
	previous := t.model
	t.model = newModel()
	tx := t.begin()
	b := tx.batch

	chains := append(t.fixedChains(), regularChain(t.inet, chainDispatch, func(chainWriter) {}))
	makeRoom(b, chains)
	if t.Scope != ScopeSidecar {
		for _, name := range upstreamTables {
			deleteIfPresent(b, &nftables.Table{Family: nftables.TableFamilyINet, Name: name})
		}
	}
	for _, s := range t.sets {
		b.addSet(s.Set, nil)
	}
	for f, servers := range t.doh {
		b.addElements(servers.Set, f.rangeElements(t.DoHServers.Ranges()))
	}
	for _, counter := range t.counters() {
		counter.Packets = t.drops.lastValue(counter) // ignored where the counter exists
		b.AddObj(counter)
	}
	for _, chain := range chains {
		b.AddChain(chain.Chain)
	}
	for _, chain := range chains {
		chain.fill(chainWriter{b, chain.Chain})
	}

	state.Grant = slices.Clone(state.Grant)
	for i := range state.Grant {
		state.Grant[i].Held = false // the sets are new
	}
	tx.apply(state)
	if err := tx.commit(); err != nil {
		t.model = previous
		return fmt.Errorf("installing table %s: %w", t.inet.Name, err)
	}
	return nil
}

// strip empties a table down to the staged sets, our counters and our fixed
// chains. The chains stay because packets are lost while a base chain is created again.
func (t *Table) strip(b *batch, table *nftables.Table, wanted []fixedChain, staged *StagedOverlay) error {
	found, err := t.list(table)
	if err != nil {
		return err
	}
	b.AddTable(table)
	b.FlushTable(table)
	for _, name := range found.sets {
		if table != t.inet || !slices.ContainsFunc(staged.sets(), func(s *set) bool { return s.Name == name }) {
			b.DelSet(&nftables.Set{Table: table, Name: name})
		}
	}
	for _, chain := range found.chains {
		if !slices.ContainsFunc(wanted, func(w fixedChain) bool { return w.Table == table && chain.is(w.Chain) }) {
			b.DelChain(&nftables.Chain{Table: table, Name: chain.name})
		}
	}
	for _, object := range found.objects {
		if object.Type != nftables.ObjTypeCounter || !slices.Contains(t.reasons, DropReason(object.Name)) {
			b.DeleteObject(object)
		}
	}
	return nil
}
