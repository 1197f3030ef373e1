package nft

import (
	"errors"
	"fmt"

	"github.com/google/nftables"
	"golang.org/x/sys/unix"

	"fastlet-egress/internal/policy"
)

// noOverlayYet stands for the operator's rules in the closed table.
var noOverlayYet = &policy.Overlay{}

// EnsureClosed installs the table with no subjects, unless a table of ours is
// there already. It reports whether one was.
func (t *Table) EnsureClosed() (existed bool, err error) {
	existed, err = t.exists()
	if err != nil || existed {
		return existed, err
	}
	return false, t.Rebuild(noOverlayYet, Change{})
}

// exists tells our table from OpenSandbox's, which has the same name, and from the bare one.
func (t *Table) exists() (bool, error) {
	sets, err := t.listSets(t.inet)
	_, exists := sets[t.revisions.Name]
	return exists, err
}

// Rebuild makes the tables hold the overlay and what state puts and grants, and nothing
// else, whatever they held before. It works in place, so no allowed packet is lost, and
// replaces the tables only if that fails.
//
// A new overlay's sets are filled first. With the overlay that is in force, Rebuild is a
// repair: its first transaction closes whatever was open, and it leaves large sets that were
// damaged to Refill. If the kernel refuses everything, rules that work stay; where there are
// none, or they are damaged, the bare chains of CloseBare close the sandboxes.
func (t *Table) Rebuild(overlay *policy.Overlay, state Change) error {
	damage := t.damage.take()
	var failures []error
	for _, method := range []rebuildMethod{keepSubjects, closeSubjects, replaceTables} {
		err := t.rebuildBy(method, overlay, state, damage)
		if err == nil {
			t.probeDestroy()
			return nil
		}
		if len(failures) == 0 || err.Error() != failures[len(failures)-1].Error() {
			failures = append(failures, err)
		}
		if errors.Is(err, unix.EMSGSIZE) {
			break // the other methods send as much
		}
	}
	t.damage.add(damage)
	if exists, _ := t.exists(); !exists || len(damage.touched) > 0 {
		failures = append(failures, t.closeBare())
	}
	return fmt.Errorf("installing table %s: %w", t.inet.Name, errors.Join(failures...))
}

func (t *Table) rebuildBy(method rebuildMethod, rules *policy.Overlay, state Change, damage damage) (err error) {
	switch {
	case t.overlay != nil && t.overlay.rules == rules:
		state.Overlay = t.overlay
	case method == replaceTables || rules == noOverlayYet:
		state.Overlay = t.planOverlay(t.divide(rules), nil)
	default:
		state.Overlay, err = t.Stage(rules)
		for err == nil && !state.Overlay.Filled() {
			err = t.Fill(state.Overlay)
		}
	}
	if err != nil {
		return err
	}
	return t.install(method, state, damage)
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
		deleted = append(deleted, familyName(table)+" "+table.Name)
	}
	deleted = append(deleted, t.deleteBareFallbacks(b)...)
	t.model = newModel()
	return deleted, t.send(b)
}

func deleteIfPresent(b *batch, table *nftables.Table) {
	b.AddTable(table)
	b.DelTable(table)
}
