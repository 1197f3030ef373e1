package subjects

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"net/netip"
	"slices"
	"time"

	"go.uber.org/zap"

	"fastlet-egress/internal/background"
	"fastlet-egress/internal/policy"
	"fastlet-egress/subjects/enforce"
	"fastlet-egress/subjects/leases"
	"fastlet-egress/subjects/state"
)

// Adopt puts the overlay in force, together with the recorded subjects that are still there.
func (r *Registry) Adopt(overlay *policy.Overlay) error {
	quarantined, err := r.parts.Store.Quarantined()
	if err != nil {
		return fmt.Errorf("listing quarantined subjects: %w", err)
	}
	for uid := range quarantined {
		r.quarantined.set(uid, true)
	}
	load := r.loadSlots
	if r.view().Pod.Sidecar {
		load = r.loadPod
	}
	stored, err := load()
	if err != nil {
		return err
	}
	stored.LoadBook = r.loadBook
	if err := r.parts.Enforcer.Adopt(overlay, stored); err != nil {
		return err
	}
	v := r.view()
	for s := range v.Subjects() {
		if s.Quarantined && !r.quarantined.has(s.UID) { // only the kernel knew
			r.quarantined.set(s.UID, true)
			r.unstored.set(s.UID, true)
		}
		r.settleCharge(s.UID)
		r.parts.OnPolicy(s.UID)
		if v.Pod.Sidecar {
			r.logWarnings(s.UID, v.RulesOf(s).Warnings())
			r.logPodPolicy("egress.loaded", s.Policy)
		}
	}
	r.parts.Log.Info("enforcing", zap.Int("adoptedSubjects", v.Len()))
	return nil
}

func (r *Registry) loadSlots() (stored enforce.Stored, err error) {
	written, err := r.parts.Store.Records()
	if err != nil {
		return stored, fmt.Errorf("listing stored subjects: %w", err)
	}
	newestFirst := func(a, b string) int { return written[b].Compare(written[a]) }
	for _, uid := range slices.SortedFunc(maps.Keys(written), newestFirst) {
		record, err := r.parts.Store.Load(uid)
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			r.unreadable.set(uid, true)
			r.parts.Log.Error("a stored policy cannot be read; its subject will be denied by default", zap.String("subject", uid), zap.Error(err))
		}
		if record.Network.Check() != nil {
			continue // it waits for a binding to say where its subject is
		}
		stored.SlotNets = append(stored.SlotNets, record.Network.SlotNet())
		s := state.Registration{UID: uid, Record: record, Quarantined: r.quarantined.has(uid), AwaitsReplay: true}
		if err := r.readDevice(&s); err != nil || s.Device != record.Device {
			r.parts.Log.Info("subject s-"+uid+": not adopted: its device has gone or been replaced", zap.String("subject", uid), zap.Error(err))
			continue
		}
		s.Vault = r.Vaults().load(&s)
		stored.Subjects = append(stored.Subjects, s)
	}
	return stored, nil
}

// loadPod starts a sidecar's subject with the configured policy. The record only
// tells whether that policy is the one in the kernel, whose leases can then stay.
func (r *Registry) loadPod() (enforce.Stored, error) {
	initial, err := r.resolveConfig(r.cfg.PodPolicy)
	if err != nil {
		return enforce.Stored{}, fmt.Errorf("the policy in OPENSANDBOX_EGRESS_RULES or POLICY_FILE: %w", err)
	}
	s := state.Registration{UID: state.PodUID, Quarantined: r.quarantined.has(state.PodUID)}
	s.Record, err = r.parts.Store.Load(s.UID)
	if err != nil || s.Policy.String() != initial.String() {
		s.Revise(initial, false)
	}
	s.Network, s.Ready = state.Network{Addr: netip.IPv4Unspecified()}, true
	return enforce.Stored{Subjects: []state.Registration{s}}, nil
}

func (r *Registry) loadBook(s state.Registration) (_ *leases.Book, digest string) {
	file, err := r.parts.Store.OpenBook(s.UID)
	if err == nil {
		defer file.Close()
		var book *leases.Book
		var header leases.Header
		book, header, err = r.parts.LeaseQuota.Decode(s.UID, r.cfg.LeaseGrace, file, time.Now())
		if err == nil && header == bookHeader(s.Fence, header.Overlay) {
			return book, header.Overlay
		}
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		r.parts.Log.Warn("a lease book cannot be read; its leases go at the next change", zap.String("subject", s.UID), zap.Error(err))
	}
	return r.parts.LeaseQuota.NewBook(s.UID, r.cfg.LeaseGrace), ""
}

// parkUnreplayed closes the adopted subjects that the Fastlet does not confirm
// in time. Their removal may have been sent while the process was down.
func (r *Registry) parkUnreplayed(ctx context.Context) {
	if !background.Sleep(ctx, r.cfg.ReplayWindow) {
		return
	}
	for adopted := range r.view().Subjects() {
		_ = r.withSubject(ctx, adopted.UID, func(s *state.Subject) error { // it fails only when the process is stopping
			if s != nil && s.AwaitsReplay {
				r.park(s, fmt.Sprintf("the Fastlet has not replayed it within %s", r.cfg.ReplayWindow))
			}
			return nil
		})
	}
}
