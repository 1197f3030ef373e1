package api

import (
	"bytes"
	"crypto/sha256"
	"crypto/subtle"
	"encoding/json"
	"errors"
	"net/http"
	"net/netip"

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
}

func thePod(options Options) subjects.Target {
	return subjects.Target{UID: state.PodUID, DryRun: options.DryRun}
}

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
	Remarks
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
	now, err := s.registry.Policy(thePod(Options{}))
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

// ErrNamesOnly refuses DropEstablished where no flow is judged.
var ErrNamesOnly = refuse(http.StatusNotImplemented, "dropEstablished needs MODE=dns+nft")

// CheckRuleCount holds a policy to MAX_RULES, which is zero if there is no such limit.
func CheckRuleCount(p *policy.Policy, maxRules int) error {
	if maxRules > 0 && p.Len() > maxRules {
		return refuse(http.StatusRequestEntityTooLarge, "the policy would have %d rules, and MAX_RULES is %d", p.Len(), maxRules)
	}
	return nil
}

func (s *sidecar) write(edit edit) handler {
	return changing(func(w http.ResponseWriter, r *http.Request, options Options) error {
		if options.DropEstablished && s.NamesOnly {
			return ErrNamesOnly
		}
		body, err := readBody(w, r)
		if err != nil {
			return err
		}
		answer, err := s.apply(r, edit, body, options)
		if err != nil {
			return err
		}
		return reply(w, http.StatusOK, answer)
	}, DropEstablished)
}

func (s *sidecar) apply(r *http.Request, edit edit, body []byte, options Options) (sidecarReply, error) {
	var reason string
	with := subjects.Replacement{DropEstablished: options.DropEstablished}
	with.Edit = func(current policy.Evaluator) (next *policy.Policy, err error) {
		next, reason, err = edit(current.Policy, body)
		switch {
		case errors.Is(err, policy.ErrTooManyRules):
			return nil, refusal{http.StatusRequestEntityTooLarge, err}
		case err != nil:
			return nil, Invalid("%w", err)
		case r.Method == http.MethodDelete:
			return next, nil
		}
		return next, CheckRuleCount(next, s.MaxRules)
	}
	now, _, err := s.registry.Replace(r.Context(), thePod(options), with)
	if err != nil {
		return sidecarReply{}, err
	}
	answer := s.replyFor(now.Policy)
	answer.Reason, answer.Remarks = reason, options.Remarks(now.Warnings...)
	if reason == reasonReset {
		answer.EnforcementMode = "" // as OpenSandbox's egress has it
	}
	if options.DropEstablished && !options.DryRun {
		answer.Dropped = &now.Ended
	}
	return answer, nil
}

func replacePolicy(current *policy.Policy, body []byte) (*policy.Policy, string, error) {
	if len(bytes.TrimSpace(body)) == 0 {
		return policy.MustParse("{}"), reasonReset, nil // not DenyAll, which may be the current policy: a reset is always stored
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
