package api

import (
	"net/http"
	"net/netip"
	"slices"
	"strings"

	"fastlet-egress/internal/credentials"
	"fastlet-egress/internal/policy"
)

// activeVaultPath is private to the two processes of OpenSandbox's egress, and is refused to everybody.
const activeVaultPath = "/credential-vault/_active"

func (s *sidecar) vaultRoutes(mux *http.ServeMux) {
	mux.Handle("GET /credential-vault", readVault(s, func(state credentials.State, _ string) (credentials.State, bool) { return state, true }))
	mux.Handle("POST /credential-vault", s.vaultWrite(func(w http.ResponseWriter, r *http.Request, options Options) error {
		return createVault(w, r, options, s.registry.Vaults(), thePod(options))
	}))
	mux.Handle("PATCH /credential-vault", s.vaultWrite(s.patchVault))
	mux.Handle("DELETE /credential-vault", s.vaultWrite(s.deleteVault))

	mux.Handle("GET /credential-vault/credentials", readVault(s, func(state credentials.State, _ string) (credentialList, bool) {
		return credentialList{state.Revision, state.Credentials}, true
	}))
	mux.Handle("GET /credential-vault/bindings", readVault(s, func(state credentials.State, _ string) (bindingList, bool) {
		return bindingList{state.Revision, state.Bindings}, true
	}))
	mux.Handle("GET /credential-vault/credentials/{name...}", readVault(s, func(state credentials.State, name string) (credentials.CredentialState, bool) {
		return find(state.Credentials, func(c credentials.CredentialState) bool { return c.Name == name })
	}))
	mux.Handle("GET /credential-vault/bindings/{name...}", readVault(s, func(state credentials.State, name string) (credentials.BindingState, bool) {
		return find(state.Bindings, func(b credentials.BindingState) bool { return b.Name == name })
	}))
}

type credentialList struct {
	Revision    int64                         `json:"revision"`
	Credentials []credentials.CredentialState `json:"credentials"`
}

type bindingList struct {
	Revision int64                      `json:"revision"`
	Bindings []credentials.BindingState `json:"bindings"`
}

func find[T any](list []T, matches func(T) bool) (item T, found bool) {
	if at := slices.IndexFunc(list, matches); at >= 0 {
		return list[at], true
	}
	return item, false
}

// readVault answers with the part of the vault's state that pick chooses.
func readVault[T any](s *sidecar, pick func(state credentials.State, name string) (T, bool)) handler {
	return func(w http.ResponseWriter, r *http.Request) error {
		vault, err := s.registry.Vaults().Get(thePod(Options{}))
		if err != nil {
			return err
		}
		name := r.PathValue("name")
		part, found := pick(vault.State(), name)
		if !found {
			return refuse(http.StatusNotFound, "the vault has nothing by the name %s", policy.Quote(name))
		}
		return reply(w, http.StatusOK, part)
	}
}

// vaultWrite refuses a write before its body is read, if the secrets in it would be useless or exposed.
func (s *sidecar) vaultWrite(write change) handler {
	return func(w http.ResponseWriter, r *http.Request) error {
		switch {
		case s.Token == "":
			return refuse(http.StatusPreconditionFailed, "the credential vault needs OPENSANDBOX_EGRESS_TOKEN, or the workload could change it")
		case s.NamesOnly:
			return refuse(http.StatusPreconditionFailed, "the credential vault needs OPENSANDBOX_EGRESS_MODE=dns+nft")
		case !s.Intercepts:
			return refuse(http.StatusPreconditionFailed, "the credential vault needs OPENSANDBOX_EGRESS_MITMPROXY_TRANSPARENT=true")
		case s.SkipsVerification:
			return refuse(http.StatusPreconditionFailed, "the credential vault cannot be used with OPENSANDBOX_EGRESS_MITMPROXY_SSL_INSECURE")
		case s.VaultRequiresTLS && !s.cameEncrypted(r):
			return refuse(http.StatusUpgradeRequired, "a write to the credential vault must come over TLS, through a trusted proxy, or from loopback")
		}
		return changing(write)(w, r)
	}
}

func (s *sidecar) cameEncrypted(r *http.Request) bool {
	peer, _ := netip.ParseAddrPort(r.RemoteAddr) // an invalid one is neither loopback nor trusted
	addr := peer.Addr().Unmap().WithZone("")
	trusted := slices.ContainsFunc(s.TrustedProxies, func(net netip.Prefix) bool { return net.Contains(addr) })
	return r.TLS != nil || addr.IsLoopback() || trusted && strings.EqualFold(strings.TrimSpace(r.Header.Get("X-Forwarded-Proto")), "https")
}

func (s *sidecar) patchVault(w http.ResponseWriter, r *http.Request, options Options) error {
	patch, err := parseBody(w, r, credentials.ParsePatch)
	if err != nil {
		return err
	}
	vault, err := s.registry.Vaults().Patch(r.Context(), thePod(options), patch)
	if err != nil {
		return err
	}
	return reply(w, http.StatusOK, vaultReply{vault.State(), options.Remarks()})
}

func (s *sidecar) deleteVault(w http.ResponseWriter, r *http.Request, options Options) error {
	if err := s.registry.Vaults().Delete(r.Context(), thePod(options)); err != nil {
		return err
	}
	return deleted(w, options)
}
