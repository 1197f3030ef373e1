package main

import (
	"context"
	"slices"
	"time"

	"go.uber.org/zap"
	"golang.org/x/time/rate"

	"fastlet-egress/internal/policy"
	"fastlet-egress/nft"
	"fastlet-egress/subjects/devices"
)

// guardFor returns nil if there is no bridge to guard, or if the bridge table does that job.
func guardFor(cfg nft.Config) *devices.Guard {
	if cfg.Scope == nft.ScopeSidecar || cfg.Has(nft.FeatureBridge) {
		return nil
	}
	return devices.NewGuard(cfg.SlotInterface)
}

func logGuardFailure(log *zap.Logger, err error) {
	log.Error("cannot keep the sandboxes on the bridge apart; none is activated until this succeeds", zap.Error(err))
}

// guardedTable is the table for the enforcer. On a kernel without the bridge family, it
// locks a subject's bridge port before the ruleset lets the subject out.
type guardedTable struct {
	*nft.Table
	guard  *devices.Guard // nil if the bridge table does its job
	log    *zap.Logger
	tidied bool // what an earlier process did with other features has been undone
}

func newGuardedTable(table *nft.Table, log *zap.Logger) *guardedTable {
	return &guardedTable{Table: table, guard: guardFor(table.Config), log: log}
}

// guardNewPorts follows the bridge's ports as they come and go, until ctx ends. It may run beside the other methods.
func (t *guardedTable) guardNewPorts(ctx context.Context) {
	if t.guard != nil {
		sometimes := rate.Sometimes{Interval: time.Minute}
		t.guard.Run(ctx, func(err error) { sometimes.Do(func() { logGuardFailure(t.log, err) }) })
	}
}

// Commit fails for the guard's sake only if it would activate a subject. A change that closes must go through.
func (t *guardedTable) Commit(changes ...nft.Change) error {
	if t.guard == nil {
		return t.Table.Commit(changes...)
	}
	for _, change := range changes {
		if len(change.Put)+len(change.Remove) == 0 {
			continue
		}
		if err := t.guard.Update(change.Remove, slotsOf(change)); err != nil && activates(change) {
			return err
		}
	}
	return t.Table.Commit(changes...)
}

// Rebuild repairs the tables first, since damaged tables may let everything out.
func (t *guardedTable) Rebuild(overlay *policy.Overlay, state nft.Change) error {
	if err := t.Table.Rebuild(overlay, state); err != nil {
		return err
	}
	if t.guard != nil {
		if err := t.guard.Replace(slotsOf(state)); err != nil && activates(state) {
			return err
		}
	}
	return t.tidy()
}

func (t *guardedTable) tidy() error {
	if t.tidied || t.Scope == nft.ScopeSidecar {
		return nil
	}
	err := t.DeleteUnusedTables()
	if err == nil && t.guard == nil {
		_, err = devices.Unguard()
	}
	t.tidied = err == nil
	return err
}

func slotsOf(change nft.Change) map[string]devices.Slot {
	slots := map[string]devices.Slot{}
	for _, s := range change.Put {
		slots[s.UID] = devices.Slot{Device: s.Device, Addr: s.Addr, MAC: devices.MAC(s.MAC)}
	}
	return slots
}

func activates(change nft.Change) bool {
	return slices.ContainsFunc(change.Put, func(s nft.Subject) bool { return s.Policy != nil })
}
