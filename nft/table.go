package nft

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"
)

// Table is our ruleset in the kernel of the current network namespace, with a model of
// what it holds. It starts no goroutine. One goroutine at a time may use it, except where a method
// says otherwise. Closing it leaves the rules in place.
type Table struct {
	*layout
	socket *socket
	drops  dropCounters
	damage damageLog
	model

	staged  *StagedOverlay // what Stage returned last
	commits uint32         // counts our transactions, so that a Monitor can tell them from other programs'
}

// model is what the kernel holds, apart from leases.
type model struct {
	overlay    *StagedOverlay        // nil until the first Rebuild
	installed  map[string]*rendering // by UID
	chainTaken map[string]bool
	members    map[element]int // for each element of a shared set, how many subjects want it
	topology   []element
	ranges     []filledSet // the interval sets that follow the topology
}

func newModel() model {
	return model{installed: map[string]*rendering{}, chainTaken: map[string]bool{}, members: map[element]int{}}
}

// Open connects to the kernel. It changes nothing.
func Open(cfg Config) (*Table, error) {
	t := &Table{layout: newLayout(cfg), model: newModel(), drops: dropCounters{last: map[counterKey]uint64{}}}
	var err error
	if t.socket, err = dial(); err != nil {
		return nil, fmt.Errorf("this kernel offers no nftables: %w", err)
	}
	if t.drops.socket, err = dial(); err != nil {
		t.socket.close()
		return nil, err
	}
	if _, err := t.rulesetGeneration(); err != nil {
		t.Close()
		if errors.Is(err, unix.EPERM) {
			return nil, fmt.Errorf("nftables needs the NET_ADMIN capability in this network namespace: %w", err)
		}
		return nil, fmt.Errorf("this kernel offers no nftables: %w", err)
	}
	return t, nil
}

// Close releases the sockets.
func (t *Table) Close() {
	t.socket.close()
	t.drops.socket.close()
}

func (t *Table) send(b *batch) error {
	sent, err := b.commit(t.socket)
	if sent && err == nil {
		t.commits++
	}
	return err
}

// Commit applies the changes as one transaction: all of them or, with an error
// other than ErrUnknownOutcome, none. No two may concern the same subject or lease.
// Edits of shared sets that the old rules must not see follow in a second transaction.
func (t *Table) Commit(changes ...Change) error {
	tx := t.begin()
	var later Change
	for _, change := range changes {
		tx.apply(t.holdBack(change, &later))
	}
	switches := tx.overlay != tx.before.overlay && tx.batch.err == nil
	err := tx.commit()
	if err != nil && switches {
		t.abandonStaged()
	}
	if err != nil || later.Empty() && len(tx.twoGenerations) == 0 {
		return err
	}
	if !later.Empty() {
		awaitPacketsInOldRules()
	}
	rest := t.begin()
	for _, uid := range tx.twoGenerations {
		rest.dropOldGeneration(uid)
	}
	rest.apply(later)
	if err := rest.commit(); err != nil {
		return errors.Join(ErrUnknownOutcome, err) // the first transaction is in force, so the caller has to rebuild
	}
	return nil
}
