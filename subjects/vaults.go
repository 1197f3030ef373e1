package subjects

import (
	"cmp"
	"context"
	"errors"

	"go.uber.org/zap"

	"fastlet-egress/internal/credentials"
	"fastlet-egress/internal/policy"
	"fastlet-egress/subjects/state"
	"fastlet-egress/subjects/vault"
)

// VaultConfig holds what the registry needs for subjects' vaults.
type VaultConfig struct {
	Store *vault.Store

	// Dir is the store's folder. If it is empty, vaults are kept in memory and travel in no snapshot.
	Dir string

	// Options.SubjectName is for a sidecar. Behind a Fastlet, each sandbox's name is taken.
	Options credentials.Options

	// CheckCA returns why HTTPS cannot be decrypted although interception is on, or nil.
	CheckCA func() error
}

// Vaults reads and changes subjects' credential vaults. A vault is a part of its
// subject's registration, so a change holds the key lock and goes through the enforcer.
type Vaults struct {
	VaultConfig
	r *Registry
}

// Vaults returns the registry's vaults.
func (r *Registry) Vaults() Vaults { return Vaults{r.parts.Vaults, r} }

var errNoVault = refuse(ErrNotFound, "credential vault not found")

func (t Target) checkVault(s *state.Subject) error {
	if err := t.check(s); err != nil {
		return err
	}
	if s.Vault.Sealed {
		return refuse(ErrConflict, "the vault is sealed for a snapshot")
	}
	return checkReadable(s.Vault)
}

func checkReadable(v state.Vault) error {
	if v.Fault == state.VaultUnreadable {
		return refuse(ErrUnavailable, "the vault's record cannot be read; the log says why")
	}
	return nil
}

// Get returns a subject's vault.
func (v Vaults) Get(t Target) (*credentials.Vault, error) {
	s := v.r.view().Subject(t.UID)
	if err := t.checkVault(s); err != nil {
		return nil, err
	}
	if s.Vault.Current == nil {
		return nil, errNoVault
	}
	return s.Vault.Current, nil
}

// Create gives a vault to a subject that has none.
func (v Vaults) Create(ctx context.Context, t Target, document credentials.Document) (*credentials.Vault, error) {
	return v.edit(ctx, t, func(s *state.Subject) (*credentials.Vault, error) {
		if s.Vault.Current != nil {
			return nil, refuse(ErrConflict, "credential vault already exists")
		}
		return v.compile(&s.Registration, document, 1)
	})
}

// Replace creates or replaces a vault. expected, unless nil, must be the current revision.
func (v Vaults) Replace(ctx context.Context, t Target, document credentials.Document, expected *int64) (*credentials.Vault, error) {
	return v.edit(ctx, t, func(s *state.Subject) (*credentials.Vault, error) {
		var revision int64
		if s.Vault.Current != nil {
			revision = s.Vault.Current.Revision()
		}
		switch {
		case expected != nil && revision == 0:
			return nil, refuse(ErrPrecondition, "expected revision %d, but the subject has no vault", *expected)
		case expected != nil && *expected != revision:
			return nil, refuse(ErrPrecondition, "expected revision %d, but it is %d", *expected, revision)
		}
		return v.compile(&s.Registration, document, revision+1)
	})
}

// Patch changes parts of a vault.
func (v Vaults) Patch(ctx context.Context, t Target, patch credentials.Patch) (*credentials.Vault, error) {
	return v.edit(ctx, t, func(s *state.Subject) (*credentials.Vault, error) {
		if s.Vault.Current == nil {
			return nil, errNoVault
		}
		next, err := s.Vault.Current.Patch(patch)
		if errors.Is(err, credentials.ErrWrongRevision) {
			return nil, refuse(ErrConflict, "%v", err)
		} else if err != nil {
			return nil, refuse(ErrInvalid, "%v", err)
		}
		return next, nil
	})
}

// Delete takes a subject's vault away.
func (v Vaults) Delete(ctx context.Context, t Target) error {
	_, err := v.edit(ctx, t, func(s *state.Subject) (*credentials.Vault, error) {
		if s.Vault.Current == nil {
			return nil, errNoVault
		}
		return nil, nil
	})
	return err
}

// edit validates, stores and applies the vault that write returns. nil deletes the vault.
func (v Vaults) edit(ctx context.Context, t Target, write func(*state.Subject) (*credentials.Vault, error)) (next *credentials.Vault, err error) {
	err = v.r.withSubject(ctx, t.UID, func(s *state.Subject) error {
		if err := t.checkVault(s); err != nil {
			return err
		}
		if next, err = write(s); err != nil {
			return err
		}
		what := "vault deleted"
		if next != nil {
			what = "vault written"
			if err := v.checkUsable(s, next); err != nil {
				return err
			}
		}
		if t.DryRun {
			trial := s.Registration
			trial.Vault = state.Vault{Current: next}
			return cmp.Or(v.r.checkMemory(&trial), v.checkSize(s, next))
		}
		return v.apply(ctx, s, next, what)
	})
	return next, err
}

func (v Vaults) checkUsable(s *state.Subject, next *credentials.Vault) error {
	if err := v.checkPolicy(&s.Registration, next); err != nil {
		return err
	}
	if err := v.CheckCA(); err != nil && next.HasHTTPS() {
		return refuse(ErrUnavailable, "a binding for https needs a certificate authority: %v", err)
	}
	return nil
}

// checkSize refuses a vault that save would find too large.
func (v Vaults) checkSize(s *state.Subject, next *credentials.Vault) error {
	if v.Dir == "" || next == nil {
		return nil
	}
	if _, err := vault.RecordOf(next, s.Fence).Encode(); err != nil {
		return refuse(ErrInvalid, "%v", err)
	}
	return nil
}

func (v Vaults) compile(s *state.Registration, document credentials.Document, revision int64) (*credentials.Vault, error) {
	options := v.Options
	if !v.r.view().Pod.Sidecar {
		options.SubjectName = s.Name
	}
	compiled, err := credentials.Compile(document, revision, options)
	if err != nil {
		return nil, refuse(ErrInvalid, "%v", err)
	}
	return compiled, nil
}

// checkPolicy refuses a vault that binds a host which the subject may not reach.
func (v Vaults) checkPolicy(s *state.Registration, next *credentials.Vault) error {
	warnings, err := next.CheckPolicy(v.r.view().Rules(cmp.Or(s.Policy, policy.DenyAll)))
	if err != nil {
		return refuse(ErrInvalid, "%v", err)
	}
	if len(warnings) > 0 {
		v.r.parts.Log.Warn("subject s-"+s.UID+": the vault's hosts are allowed only by default", zap.String("subject", s.UID), zap.Strings("warnings", warnings))
	}
	return nil
}

// apply stores a vault and then puts it in force, unsealed. If either fails, the old vault stays.
func (v Vaults) apply(ctx context.Context, s *state.Subject, next *credentials.Vault, what string) error {
	registration := s.Registration
	registration.Vault = state.Vault{Current: next}
	if err := v.r.reserveMemory(&registration); err != nil {
		return err
	}
	defer v.r.settleCharge(s.UID)
	if err := v.save(s, next); errors.Is(err, vault.ErrTooLarge) {
		return refuse(ErrInvalid, "%v", err)
	} else if err != nil {
		return err
	}
	if _, err := v.r.change(ctx, s, registration); err != nil {
		if v.save(s, s.Vault.Current) != nil {
			// A refused vault must not come into force at the next start.
			err = errors.Join(err, errors.New("the previous vault could not be put back, and a restart would lose it"), v.forget(s.UID))
		}
		return err
	}
	v.r.logf(s.UID, "%s", what)
	return nil
}

func (v Vaults) save(s *state.Subject, next *credentials.Vault) error {
	switch {
	case v.Dir == "":
		return nil
	case next == nil:
		return v.Store.Delete(s.UID)
	}
	return v.Store.Save(s.UID, vault.RecordOf(next, s.Fence))
}

// forget deletes a UID's vault and seal. If the disk refuses, runMaintenance tries again.
func (v Vaults) forget(uid string) error {
	err := v.Store.Forget(uid)
	if err != nil {
		v.r.unstored.set(uid, true)
	}
	return err
}
