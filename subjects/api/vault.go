package api

import (
	"net/http"

	"fastlet-egress/internal/credentials"
	"fastlet-egress/subjects"
)

// vaultRoutes adds the vault's routes of the fast-sandbox profile.
func (s *fastSandbox) vaultRoutes(mux *http.ServeMux) {
	mux.Handle("GET /vault/{uid}", handler(s.getVault))
	mux.Handle("POST /vault/{uid}", changing(s.postVault))
	mux.Handle("PUT /vault/{uid}", changing(s.putVault))
	mux.Handle("DELETE /vault/{uid}", changing(s.deleteVault))
}

// revealedVault is the one reply that holds secrets. OpenSandbox's server merges a PATCH into it.
type revealedVault struct {
	Revision int64 `json:"revision"`
	credentials.Revealed
}

func (s *fastSandbox) getVault(w http.ResponseWriter, r *http.Request) error {
	vault, err := s.registry.Vaults().Get(targetOf(r, Options{}))
	if err != nil {
		return err
	}
	w.Header().Set("Cache-Control", "no-store")
	return reply(w, http.StatusOK, revealedVault{vault.Revision(), vault.Document().Reveal()})
}

// vaultReply answers a write.
type vaultReply struct {
	credentials.State
	Remarks
}

func (s *fastSandbox) postVault(w http.ResponseWriter, r *http.Request, options Options) error {
	return createVault(w, r, options, s.registry.Vaults(), targetOf(r, options))
}

func createVault(w http.ResponseWriter, r *http.Request, options Options, vaults subjects.Vaults, target subjects.Target) error {
	document, err := parseBody(w, r, credentials.ParseDocument)
	if err != nil {
		return err
	}
	vault, err := vaults.Create(r.Context(), target, document)
	if err != nil {
		return err
	}
	return reply(w, http.StatusCreated, vaultReply{vault.State(), options.Remarks()})
}

func (s *fastSandbox) putVault(w http.ResponseWriter, r *http.Request, options Options) error {
	var expected *int64
	document, err := parseBody(w, r, func(body []byte) (document credentials.Document, err error) {
		document, expected, err = credentials.ParseReplacement(body)
		return document, err
	})
	if err != nil {
		return err
	}
	vault, err := s.registry.Vaults().Replace(r.Context(), targetOf(r, options), document, expected)
	if err != nil {
		return err
	}
	return reply(w, createdOrOK(vault.Revision() == 1), vaultReply{vault.State(), options.Remarks()})
}

func (s *fastSandbox) deleteVault(w http.ResponseWriter, r *http.Request, options Options) error {
	if err := s.registry.Vaults().Delete(r.Context(), targetOf(r, options)); err != nil {
		return err
	}
	return deleted(w, options)
}
