package enforce

import (
	"cmp"
	"context"
	"net/netip"

	"fastlet-egress/internal/policy"
	"fastlet-egress/nft"
	"fastlet-egress/subjects/leases"
	"fastlet-egress/subjects/state"
)

// Reload puts a new overlay in force: one transaction rewrites every subject and
// the port cap, and drops the leases unless the edit keeps them. If it fails, the old overlay stays. It returns
// the subjects whose connections are to be judged again, as Put does. Calls must not overlap.
func (e *Enforcer) Reload(ctx context.Context, overlay *policy.Overlay) (rejudge []netip.Addr, err error) {
	if overlay == e.View().Overlay {
		return nil, nil
	}
	scan := e.scanOverlay(overlay, e.View().Overlay, func() { _ = e.pacer.Yield(ctx) }) // the end of ctx is noticed below

	// Each step of the staging is a job of its own, so that lookups get their leases in between.
	var staged *nft.StagedOverlay
	var filled bool // only the writer may look into staged
	err = e.writer.withTable(opApply, func(table Table) (err error) {
		staged, err = table.StageScanned(scan)
		filled = err == nil && staged.Filled()
		return err
	})
	for err == nil && !filled {
		if err = cmp.Or(e.pacer.Yield(ctx), ctx.Err()); err == nil {
			err = e.writer.withTable(opApply, func(table Table) error {
				err := table.Fill(staged)
				filled = staged.Filled()
				return err
			})
		}
	}
	if err == nil {
		err = e.pacer.Yield(ctx)
	}
	if err != nil {
		return nil, err
	}
	err = e.writer.queue.do(&job{operation: opApply, plan: func(v *state.View) (s step, _ error) {
		s, rejudge = e.planner.reload(v, overlay)
		s.change.Overlay = staged
		return s, nil
	}})
	return rejudge, err
}

func (p *planner) reload(v *state.View, overlay *policy.Overlay) (_ step, rejudged []netip.Addr) {
	next := v.Edit()
	next.Overlay = overlay
	var change nft.Change
	var bookEdits []func()
	mode, leasesStay := leaseMode(v.Overlay.LeaseDigest, overlay), false
	for prev := range v.Subjects() {
		s := new(*prev)
		if s.Active() {
			rejudge := alwaysRejudges(next.View, s)
			edit := p.rework(next.View, s, rejudge, mode)
			bookEdits = append(bookEdits, edit.editBook)
			change.Grant, change.Revoke = append(change.Grant, edit.change.Grant...), append(change.Revoke, edit.change.Revoke...)
			leasesStay = leasesStay || len(s.Book.Held()) > 0
			if rejudge {
				rejudged = append(rejudged, s.Network.Addr)
			}
		}
		next.Put(s)
		change.Put = append(change.Put, kernelSubject(next.View, s))
	}
	// Flushing the sets is far cheaper than revoking each element, but would interrupt a lease that stays.
	if !leasesStay {
		change.DropLeases, change.Revoke = true, nil
	}
	editBooks := func() {
		for _, edit := range bookEdits {
			edit()
		}
	}
	return step{change: change, editBook: editBooks, editView: func(d state.Draft) { *d.View = *next.View }}, rejudged
}

// leaseMode says what an overlay does to the leases that were earned under a digest.
// Books of format 1 name the overlay's whole digest.
func leaseMode(earnedUnder string, overlay *policy.Overlay) leases.Mode {
	if overlay.KeepLeases || earnedUnder == overlay.LeaseDigest || earnedUnder == overlay.Digest {
		return leases.Keep
	}
	return leases.DropAll
}
