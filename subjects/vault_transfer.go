package subjects

import (
	"context"
	"errors"
	"fmt"
	"io/fs"

	"go.uber.org/zap"

	"fastlet-egress/internal/credentials"
	"fastlet-egress/subjects/state"
	"fastlet-egress/subjects/store"
	"fastlet-egress/subjects/vault"
)

// load reads the stored vault of a subject that is about to be bound or adopted. An adopted
// subject's vault was in force a moment ago, so it is not checked against the policy again.
func (v Vaults) load(s *state.Registration) (loaded state.Vault) {
	loaded.Sealed = v.Store.Sealed(s.UID, s.Fence)
	record, err := v.Store.Load(s.UID)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return loaded
	case errors.Is(err, vault.ErrCorrupt):
		loaded.Fault, err = state.VaultDegraded, errors.Join(err, v.Store.Delete(s.UID))
	case err != nil:
		loaded.Fault = state.VaultUnreadable
	case record.Fence != s.Fence:
		v.r.logFailure("cannot delete the vault of an earlier incarnation", v.forget(s.UID))
		return state.Vault{}
	default:
		compiled, refused := v.compile(s, record.Document, record.Revision)
		if refused == nil && s.Policy != nil && !s.AwaitsReplay {
			refused = v.checkPolicy(s, compiled)
		}
		if refused == nil {
			v.r.logf(s.UID, "vault reloaded from file (revision=%d)", record.Revision)
			loaded.Current = compiled
			return loaded
		}
		loaded.Fault, err = state.VaultDegraded, refused
	}
	v.r.parts.Log.Error("a stored vault cannot be used; its subject's requests go without credentials", zap.String("subject", s.UID), zap.Error(err))
	return loaded
}

// Export writes a subject's vault to a snapshot, or clears the path if there is none.
// Sealing it then keeps a change from being acknowledged that the snapshot would not carry.
func (v Vaults) Export(ctx context.Context, t Transfer, seal bool) error {
	return v.r.transfer(ctx, t, func(s *state.Subject, snapshot store.Snapshot) error {
		if v.Dir == "" {
			return snapshot.Clear() // the status does not offer the transfer, but a template's snapshot asks all the same
		}
		data, err := v.exported(s, t)
		if err != nil {
			return err
		}
		if data == nil {
			err = snapshot.Clear()
		} else {
			err = snapshot.WriteBytes(data)
		}
		if err != nil {
			return fmt.Errorf("writing the snapshot: %w", err)
		}
		if s != nil && seal && !s.Vault.Sealed {
			if err := v.seal(ctx, s); err != nil {
				return err
			}
		}
		if data != nil {
			v.r.logf(t.UID, "vault exported to snapshot bundle")
		}
		return nil
	})
}

// exported also finds the vault of a subject that waits for its replay. It returns nil if there is nothing to carry.
func (v Vaults) exported(s *state.Subject, t Transfer) ([]byte, error) {
	switch {
	case s != nil && s.Vault.Current != nil:
		return vault.RecordOf(s.Vault.Current, s.Fence).Encode()
	case s != nil:
		return nil, checkReadable(s.Vault)
	}
	record, found, err := v.waitingRecord(t)
	if !found {
		return nil, err
	}
	return record.Encode()
}

// waitingRecord returns the stored vault of an absent subject, if it is for this fence.
func (v Vaults) waitingRecord(t Transfer) (record vault.Record, found bool, err error) {
	record, err = v.Store.Load(t.UID)
	if err != nil && !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, vault.ErrCorrupt) {
		return record, false, refuse(ErrUnavailable, "the stored vault cannot be read: %v", err)
	}
	return record, err == nil && record.Fence == t.Fence, nil
}

func (v Vaults) seal(ctx context.Context, s *state.Subject) error {
	if err := v.Store.Seal(s.UID, s.Fence); err != nil {
		return err
	}
	next := s.Registration
	next.Vault.Sealed = true
	if _, err := v.r.change(ctx, s, next); err != nil {
		return errors.Join(err, v.Store.Unseal(s.UID))
	}
	return nil
}

var errNoVaultDir = errors.New("vaults cannot be imported without OPENSANDBOX_EGRESS_VAULT_DIR")

// Import takes a subject's vault from a snapshot, unless the subject has a higher revision,
// and unseals it. Before the binding, which is the usual case, the vault is only stored.
func (v Vaults) Import(ctx context.Context, t Transfer) error {
	return v.r.transfer(ctx, t, func(s *state.Subject, snapshot store.Snapshot) error {
		if v.Dir == "" {
			return errNoVaultDir
		}
		// The sandbox resumes even if the import fails, and its owner must then be able to write a new vault.
		if err := v.unseal(ctx, t.UID, s); err != nil {
			return err
		}
		imported, err := readVaultSnapshot(snapshot, t)
		if err != nil {
			return err
		}
		if s == nil {
			return v.importWaiting(t, imported)
		}
		s = v.r.view().Subject(t.UID)
		next, err := v.importedFor(s, imported)
		if err != nil || next == nil {
			return err
		}
		return v.apply(ctx, s, next, "vault imported")
	})
}

// importedFor compiles and checks an imported vault. It returns nil if the subject's own is newer.
func (v Vaults) importedFor(s *state.Subject, imported vault.Record) (*credentials.Vault, error) {
	if err := checkReadable(s.Vault); err != nil || s.Vault.Current != nil && s.Vault.Current.Revision() > imported.Revision {
		return nil, err
	}
	next, err := v.compile(&s.Registration, imported.Document, imported.Revision)
	if err != nil {
		return nil, err
	}
	return next, v.checkPolicy(&s.Registration, next)
}

func (v Vaults) unseal(ctx context.Context, uid string, s *state.Subject) error {
	if err := v.Store.Unseal(uid); err != nil || s == nil || !s.Vault.Sealed {
		return err
	}
	next := s.Registration
	next.Vault.Sealed = false
	_, err := v.r.change(ctx, s, next)
	return err
}

func readVaultSnapshot(snapshot store.Snapshot, t Transfer) (vault.Record, error) {
	data, err := snapshot.ReadBytes(vault.MaxRecordBytes)
	if err != nil {
		return vault.Record{}, t.readFailure(err)
	}
	record, err := vault.Decode(data)
	if err != nil {
		return vault.Record{}, refuse(ErrInvalid, "snapshot.path: %v", err)
	}
	record.Fence = t.Fence
	return record, nil
}

func (v Vaults) importWaiting(t Transfer, imported vault.Record) error {
	if _, err := v.compile(&state.Registration{}, imported.Document, imported.Revision); err != nil {
		return err
	}
	local, found, err := v.waitingRecord(t)
	if err != nil || found && local.Revision > imported.Revision {
		return err
	}
	if err := v.Store.Save(t.UID, imported); err != nil {
		return err
	}
	v.r.logf(t.UID, "vault imported")
	return nil
}
