package subjects

import (
	"context"
	"maps"
	"net/netip"
	"slices"

	"fastlet-egress/internal/policy"
	"fastlet-egress/nft"
	"fastlet-egress/subjects/leases"
)

// Reload puts a new overlay in force: one transaction rebuilds every subject
// and the port cap, and drops the leases. If it fails, the old overlay stands.
// Calls must not overlap.
func (r *Registry) Reload(ctx context.Context, overlay *policy.Overlay) error {
	if overlay == r.view().overlay {
		return nil
	}
	// Each step is a job of its own, so lookups get their leases in between.
	var staged *nft.StagedOverlay
	err := r.onWriter(opApply, func() (err error) {
		staged, err = r.Kernel.Stage(overlay)
		return err
	})
	for err == nil && !staged.Filled() {
		if err = ctx.Err(); err == nil {
			err = r.onWriter(opApply, func() error { return r.Kernel.Fill(staged) })
		}
	}
	if err != nil {
		return err
	}

	var rejudged []netip.Addr
	err = r.do(&job{operation: opApply, plan: func(v *view) (s step, _ error) {
		s, rejudged = r.planReload(v, overlay)
		s.change.Overlay = staged
		return s, nil
	}})
	if err != nil || len(rejudged) == 0 {
		return err
	}
	for _, source := range rejudged {
		r.relays.Rejudge(source)
	}
	r.awaitSweep(ctx, r.sweeps.request())
	return nil
}

func (r *Registry) planReload(v *view, overlay *policy.Overlay) (_ step, rejudged []netip.Addr) {
	next := v.clone()
	next.overlay = overlay
	var change nft.Change
	for _, prev := range v.byUID {
		s := *prev
		if s.active() {
			rejudge := next.dropsEstablished(&s)
			edit := r.rework(next, &s, rejudge, leases.DropAll)
			change.Grant, change.Revoke = append(change.Grant, edit.Grant...), append(change.Revoke, edit.Revoke...)
			if rejudge {
				rejudged = append(rejudged, s.Network.Addr)
			}
		}
		next.put(&s)
		change.Put = append(change.Put, next.forKernel(&s))
	}
	// Flushing is far cheaper than revoking one by one, but would make a gap in a lease that stays.
	if !slices.ContainsFunc(slices.Collect(maps.Values(next.byUID)), holdsLeases) {
		change.DropLeases, change.Revoke = true, nil
	}
	return step{change: change, update: func(v *view) { *v = *next }}, rejudged
}

func holdsLeases(s *subject) bool { return s.active() && len(s.book.Held()) > 0 }
