package api

import (
	"bytes"
	"crypto/sha256"
	"crypto/subtle"
	"encoding/json"
	"errors"
	"net/http"
	"net/netip"
	"sync"

	"fastlet-egress/internal/budget"
	"fastlet-egress/internal/policy"
	"fastlet-egress/subjects"
	"fastlet-egress/subjects/state"
)

// TokenHeader carries the sidecar's token.
const TokenHeader = "OPENSANDBOX-EGRESS-AUTH"

// SidecarConfig holds the settings of the sidecar's routes.
type SidecarConfig struct {
	Token     string // if empty, anybody may call
	Mode      string // as replies show it
	NamesOnly bool   // nothing but DNS is enforced
	MaxRules  int    // zero is no limit of its own

	Intercepts        bool // a vault's credentials are put into requests
	SkipsVerification bool // origins' certificates are not checked

	// VaultRequiresTLS refuses a vault that has crossed a network in plain text. TrustedProxies may vouch that it has not.
	VaultRequiresTLS bool
	TrustedProxies   []netip.Prefix
}

type sidecar struct {
	SidecarConfig
	registry *subjects.Registry
	writing  sync.Mutex // an edit reads the policy that it replaces
}

var thePod = subjects.Target{UID: state.PodUID}

// Sidecar returns the routes of the sidecar profile. operator adds those of the commands.
func Sidecar(cfg SidecarConfig, registry *subjects.Registry, operator func(*http.ServeMux), memory *budget.Account) http.Handler {
	s := &sidecar{SidecarConfig: cfg, registry: registry}
	mux := http.NewServeMux()
	mux.Handle("GET /healthz", handler(s.health))
	mux.Handle("GET /policy", handler(s.get))
	mux.Handle("POST /policy", s.write(replacePolicy))
	mux.Handle("PUT /policy", s.write(replacePolicy))
	mux.Handle("PATCH /policy", s.write(prependRules))
	mux.Handle("DELETE /policy", s.write(removeTargets))
	s.vaultRoutes(mux)
	operator(mux)
	limited := limitMemory(memory, mux)
	return handler(func(w http.ResponseWriter, r *http.Request) error {
		if r.URL.Path == activeVaultPath {
			return refuse(http.StatusForbidden, "forbidden")
		}
		if s.authorised(r) {
			trustConnection(r)
		} else if r.URL.Path != "/healthz" {
			return refuse(http.StatusUnauthorized, "unauthorized")
		}
		limited.ServeHTTP(w, r)
		return nil
	})
}

// authorised compares digests, so that not even the token's length shows in the time taken.
func (s *sidecar) authorised(r *http.Request) bool {
	want, got := sha256.Sum256([]byte(s.Token)), sha256.Sum256([]byte(r.Header.Get(TokenHeader)))
	return s.Token == "" || subtle.ConstantTimeCompare(want[:], got[:]) == 1
}

func (s *sidecar) health(w http.ResponseWriter, _ *http.Request) error {
	if err := s.registry.Status().Require(state.Enforcing); err != nil {
		return refusal{http.StatusServiceUnavailable, err}
	}
	_, _ = w.Write([]byte("ok")) // a client that has gone needs no answer
	return nil
}

type sidecarReply struct {
	Status          string         `json:"status"`
	Mode            string         `json:"mode"`
	EnforcementMode string         `json:"enforcementMode,omitempty"`
	Reason          string         `json:"reason,omitempty"`
	Policy          *policy.Policy `json:"policy,omitempty"`
	Dropped         *int           `json:"droppedEstablished,omitempty"`
	Warnings        []string       `json:"warnings,omitempty"`
}

func (s *sidecar) replyFor(p *policy.Policy) sidecarReply {
	r := sidecarReply{Status: "ok", Mode: "deny_all", EnforcementMode: s.Mode}
	if p.Len() > 0 {
		r.Mode = "enforcing"
	} else if p.DefaultAllow() {
		r.Mode = "allow_all"
	}
	return r
}

func (s *sidecar) get(w http.ResponseWriter, _ *http.Request) error {
	now, err := s.registry.Policy(thePod)
	if err != nil {
		return err
	}
	body := s.replyFor(now.Policy)
	body.Policy = now.Policy
	return reply(w, http.StatusOK, body)
}

// edit works out the next policy from a request's body. It may return the current one.
type edit func(current *policy.Policy, body []byte) (next *policy.Policy, reason string, err error)

const (
	reasonReset   = "policy reset to default deny-all"
	reasonNoMatch = "no matching targets found"
)

func (s *sidecar) write(edit edit) handler {
	return func(w http.ResponseWriter, r *http.Request) error {
		drop, err := dropEstablished(r)
		if err != nil {
			return err
		} else if drop && s.NamesOnly {
			return refuse(http.StatusNotImplemented, "dropEstablished needs MODE=dns+nft")
		}
		body, err := readBody(w, r)
		if err != nil {
			return err
		}
		answer, err := s.apply(r, edit, body, drop)
		if err != nil {
			return err
		}
		return reply(w, http.StatusOK, answer)
	}
}

func (s *sidecar) apply(r *http.Request, edit edit, body []byte, drop bool) (sidecarReply, error) {
	s.writing.Lock()
	defer s.writing.Unlock()
	now, err := s.registry.Policy(thePod)
	if err != nil {
		return sidecarReply{}, err
	}
	next, reason, err := edit(now.Policy, body)
	switch {
	case errors.Is(err, policy.ErrTooManyRules):
		return sidecarReply{}, refusal{http.StatusRequestEntityTooLarge, err}
	case err != nil:
		return sidecarReply{}, Invalid("%w", err)
	case s.MaxRules > 0 && next.Len() > s.MaxRules && r.Method != http.MethodDelete:
		return sidecarReply{}, refuse(http.StatusRequestEntityTooLarge, "the policy would have %d rules, and MAX_RULES is %d", next.Len(), s.MaxRules)
	}
	if reason != reasonNoMatch || drop {
		if now, _, err = s.registry.Replace(r.Context(), thePod, subjects.Replacement{Policy: next, DropEstablished: drop}); err != nil {
			return sidecarReply{}, err
		}
	}
	answer := s.replyFor(now.Policy)
	if answer.Reason, answer.Warnings = reason, now.Warnings; reason == reasonReset {
		answer.EnforcementMode = "" // as OpenSandbox's egress has it
	}
	if drop {
		answer.Dropped = &now.Ended
	}
	return answer, nil
}

func replacePolicy(current *policy.Policy, body []byte) (*policy.Policy, string, error) {
	if len(bytes.TrimSpace(body)) == 0 {
		return policy.DenyAll, reasonReset, nil
	}
	next, err := policy.ParseLenient(body)
	if err != nil {
		return nil, "", err
	}
	return next, "", next.CheckReplaces(current)
}

func prependRules(current *policy.Policy, body []byte) (*policy.Policy, string, error) {
	var rules []json.RawMessage
	if err := policy.DecodeJSON(body, &rules, policy.AnyFields); err != nil {
		return nil, "", err
	}
	next, err := current.Prepend(rules)
	return next, "", err
}

func removeTargets(current *policy.Policy, body []byte) (*policy.Policy, string, error) {
	var targets []string
	if err := policy.DecodeJSON(body, &targets, policy.AnyFields); err != nil {
		return nil, "", err
	}
	next, err := current.Without(targets)
	if next == current {
		return next, reasonNoMatch, err
	}
	return next, "", err
}
