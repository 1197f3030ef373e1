package subjects

import (
	"cmp"
	"context"

	"fastlet-egress/subjects/state"
	"fastlet-egress/subjects/store"
)

// The methods in this file are the dry runs of the Fastlet's calls and of quarantines. Each returns the refusal that
// the call itself would get. None of them can tell whether the disk and the kernel would take the change.

// CheckBind is the dry run of Bind. Unlike Bind, it removes no predecessor.
func (r *Registry) CheckBind(ctx context.Context, b Binding) (warnings []string, err error) {
	err = r.withSubject(ctx, b.UID, func(s *state.Subject) error {
		input, err := b.parse()
		if err != nil {
			return refuse(ErrInvalid, "%v", err)
		}
		v := r.view()
		switch again, hasNetwork := s != nil && s.Fence == b.Fence, b.Network.Addr.IsValid(); {
		case again && hasNetwork && b.Network != s.Network:
			return errOtherNetwork
		case s != nil && !again && !hasNetwork:
			return errNoNetwork
		case s == nil && hasNetwork && v.At(b.Network.Addr) == nil && v.Len() >= state.MaxSubjects:
			return errTooManySubjects
		case input == nil:
			return nil
		}
		if input, err = r.resolve(input); err != nil {
			return refuse(ErrInvalid, "binding.input: %v", err)
		}
		warnings = v.Rules(input).Warnings()
		next := state.Registration{UID: b.UID}
		next.Policy = input
		return r.checkMemory(&next)
	})
	return warnings, err
}

// CheckActivate is the dry run of Activate.
func (r *Registry) CheckActivate(ctx context.Context, uid string, fence state.Fence) error {
	return r.withSubject(ctx, uid, func(s *state.Subject) error {
		return checkActivation(s, fence)
	})
}

// CheckExport is the dry run of the export of a policy or a vault.
func (r *Registry) CheckExport(ctx context.Context, t Transfer) error {
	return r.transfer(ctx, t, func(*state.Subject, store.Snapshot) error { return nil })
}

// CheckImport is the dry run of Import. Unlike Import, it does not close a subject whose snapshot is bad.
func (r *Registry) CheckImport(ctx context.Context, t Transfer) error {
	return r.transfer(ctx, t, func(_ *state.Subject, snapshot store.Snapshot) error {
		if _, err := snapshot.Read(); err != nil {
			return t.readFailure(err)
		}
		return nil
	})
}

// CheckImport is the dry run of Import.
func (v Vaults) CheckImport(ctx context.Context, t Transfer) error {
	return v.r.transfer(ctx, t, func(s *state.Subject, snapshot store.Snapshot) error {
		if v.Dir == "" {
			return errNoVaultDir
		}
		imported, err := readVaultSnapshot(snapshot, t)
		if err != nil {
			return err
		}
		if s == nil {
			_, err := v.compile(&state.Registration{}, imported.Document, imported.Revision)
			return err
		}
		_, err = v.importedFor(s, imported)
		return err
	})
}

// CheckQuarantine is the dry run of Quarantine.
func (r *Registry) CheckQuarantine(uid string) error {
	unknown := r.CheckRelease(uid)
	if unknown == nil {
		return nil
	}
	// Listing finds an unreadable record too, and never uses the caller's text as a path.
	records, err := r.parts.Store.Records()
	if _, waiting := records[uid]; !waiting {
		return cmp.Or(err, unknown)
	}
	return nil
}

// CheckRelease is the dry run of Release.
func (r *Registry) CheckRelease(uid string) error {
	if r.view().Subject(uid) == nil && !r.quarantined.has(uid) {
		return refuse(ErrNotFound, "there is no subject %q", uid)
	}
	return nil
}

// checkMemory reports whether a subject's next policy and vault would fit. It needs the key lock.
func (r *Registry) checkMemory(next *state.Registration) error {
	defer r.settleCharge(next.UID)
	return r.reserveMemory(next)
}
