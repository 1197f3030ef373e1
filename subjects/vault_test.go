package subjects_test

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"fastlet-egress/internal/credentials"
	"fastlet-egress/subjects"
	"fastlet-egress/subjects/state"
	"fastlet-egress/subjects/store"
)

var subjectA = subjects.Target{UID: "a"}

func (r *rig) putVault(secret string) error {
	document, err := credentials.ParseDocument([]byte(`{"credentials":[{"name":"key","source":{"value":"` + secret + `"}}],
		"bindings":[{"name":"api","match":{"hosts":["api.test"]},"auth":{"type":"bearer","credential":"key"}}]}`))
	r.must(err)
	_, err = r.Vaults().Replace(r.t.Context(), subjectA, document, nil)
	return err
}

// secret returns the value in subject a's vault, or else the error.
func (r *rig) secret() string {
	vault, err := r.Vaults().Get(subjectA)
	if err != nil {
		return err.Error()
	}
	return vault.Document().Credentials[0].Source.Value.Reveal()
}

const noVault = "credential vault not found"

func TestVaultIsStoredFirstAndOutlastsARestart(t *testing.T) {
	withRig(t, func(r *rig) {
		r.create("a")
		r.must(r.expectCalls(func() error { return r.putVault("one") }, "write vault/a.json", "put a"))
		for _, refuser := range []string{"write", "put"} {
			r.fakes.fail(refuser, syscall.EIO)
			r.expect(errors.Is(r.putVault("two"), syscall.EIO) && r.secret() == "one", "a write that fails leaves the old vault")
			r.fakes.fail(refuser, nil)
		}
		_, err := r.lockDown("a", false)
		r.must(err)
		r.restart()
		r.expect(r.secret() == "one", "the next start has the old vault, whatever the policy has become")
	})
}

func TestVaultGoesWithItsSubject(t *testing.T) {
	next := state.Fence{Incarnation: "second", Attachment: "second"}
	rebind := func(r *rig) {
		_, err := r.Bind(r.t.Context(), subjects.Binding{UID: "a", Fence: next, Network: slot, Input: new(wide)})
		r.must(err)
	}
	for name, end := range map[string]func(*rig){
		"removal":  func(r *rig) { r.must(r.Remove("a", fence)) },
		"takeover": func(r *rig) { r.must(r.bind("heir", wide)) },
		"rebind":   rebind,
		"rebind after a lost removal": func(r *rig) {
			r.fakes.adoptNone = true
			r.restart()
			rebind(r)
		},
		"a day without a replay": func(r *rig) {
			r.restart()
			r.pass(26 * time.Hour)
		},
		"removal while the disk fails": func(r *rig) {
			r.fakes.fail("unlink", syscall.EIO)
			r.expect(r.Remove("a", fence) != nil, "the caller hears of the disk")
			r.create("a")
			r.expect(r.secret() == noVault, "the file that is left counts as gone")
			r.fakes.fail("unlink", nil)
			r.pass(time.Second)
		},
	} {
		t.Run(name, func(t *testing.T) {
			withRig(t, func(r *rig) {
				r.create("a")
				r.must(r.putVault("one"))
				r.must(r.Vaults().Export(t.Context(), subjects.Transfer{UID: "a", Fence: fence, Path: filepath.Join(t.TempDir(), "v")}, true))
				r.expect(r.stored("vault/a.json") && r.stored("vault/a.json.sealed"), "the vault and its seal are stored")
				end(r)
				r.expect(!r.stored("vault/a.json") && !r.stored("vault/a.json.sealed") && r.secret() != "one", "they have gone")
			})
		})
	}
}

func TestVaultTravelsThroughASnapshot(t *testing.T) {
	transfer := subjects.Transfer{UID: "a", Fence: fence, Path: filepath.Join(t.TempDir(), "vault.json")}
	withRig(t, func(r *rig) {
		ctx := r.t.Context()
		r.create("a")
		r.must(r.putVault("one"))
		r.must(r.Vaults().Export(ctx, transfer, false))
		r.must(r.putVault("two"))
		r.must(r.Vaults().Import(ctx, transfer))
		r.expect(r.secret() == "two", "a higher revision stays")

		r.must(r.Vaults().Export(ctx, transfer, true))
		r.restart()
		r.expect(errors.Is(r.putVault("three"), subjects.ErrConflict), "the seal outlasts a restart")
		r.must(r.Vaults().Import(ctx, transfer))
		r.must(r.putVault("three"))

		r.must(r.Remove("a", fence))
		r.must(r.Vaults().Import(ctx, transfer))
		r.create("a")
		r.expect(r.secret() == "two", "an import before the binding comes into force with it")

		r.must(r.Remove("a", fence))
		r.must(r.Vaults().Import(ctx, transfer))
		r.must(r.bind("a", "{}"))
		r.expect(r.secret() == noVault && len(r.DegradedVaults()) == 1 && r.stored("vault/a.json"), "one that the policy refuses is kept, but not used")
		r.expect(errors.Is(r.Vaults().Import(ctx, transfer), subjects.ErrInvalid), "after the binding it is refused")

		r.must(r.Vaults().Export(ctx, transfer, false))
		_, err := os.Stat(transfer.Path)
		r.expect(errors.Is(err, os.ErrNotExist) && errors.Is(r.Vaults().Import(ctx, transfer), subjects.ErrNotFound), "with no vault the path is cleared")
	})
}

func TestDamagedVaultRecords(t *testing.T) {
	withRig(t, func(r *rig) {
		r.create("a")
		r.must(r.fakes.Write("vault/a.json", []byte(`{"v":1,"revision":1,"vault":{"credentials":[{"name":"k","source":{"value":"s3`), store.ProcessCrash))
		r.restart()
		r.expect(r.secret() == noVault && len(r.DegradedVaults()) == 1 && !r.stored("vault/a.json"), "a corrupt record is deleted")
		r.must(r.putVault("one"))
		r.expect(len(r.DegradedVaults()) == 0, "a write ends that")

		r.must(r.fakes.Write("vault/a.json", []byte(`{"v":7}`), store.ProcessCrash))
		r.restart()
		r.expect(errors.Is(r.putVault("two"), subjects.ErrUnavailable) && strings.Contains(r.secret(), "cannot be read"), "a later format is refused")
		r.expect(r.stored("vault/a.json") && r.subject("a").Active(), "it is kept, and the policy is served")
	})
}
