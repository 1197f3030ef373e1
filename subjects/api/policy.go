package api

import (
	"encoding/json"
	"net/http"
	"strings"

	"fastlet-egress/internal/policy"
	"fastlet-egress/subjects"
)

// checkSubjectPath sees the UID before the mux does, which would answer "." and
// ".." with a redirect. The Fastlet relays whatever path its caller chose, and
// vouches only for the UID in the header.
func checkSubjectPath(next http.Handler) http.Handler {
	return handler(func(w http.ResponseWriter, r *http.Request) error {
		uid, hasUID := strings.CutPrefix(r.URL.Path, "/policy/")
		if !hasUID {
			uid, hasUID = strings.CutPrefix(r.URL.Path, "/vault/")
		}
		if err := checkUID(uid); hasUID && err != nil {
			return Invalid("uid: %w", err)
		}
		for _, verified := range r.Header.Values("X-Sandbox-Uid") {
			if hasUID && verified != uid {
				return refuse(http.StatusForbidden, "X-Sandbox-Uid names another subject than the path")
			}
			if !hasUID && !openToRelays(r.URL.Path) {
				return refuse(http.StatusForbidden, "a request that is relayed for a sandbox may only concern its policy or its vault")
			}
		}
		next.ServeHTTP(w, r)
		return nil
	})
}

// openToRelays keeps a sandbox's owner from the routes of the Fastlet and the operator, such as
// the one that ends a quarantine. OpenSandbox's server tries the last two, and expects 404 here.
func openToRelays(path string) bool {
	return path == "/policy" || path == "/healthz" || strings.HasPrefix(path, "/vault-state/") || strings.HasPrefix(path, "/credential-vault")
}

func targetOf(r *http.Request, options Options) subjects.Target {
	return subjects.Target{UID: r.PathValue("uid"), Incarnation: r.Header.Get("X-Fast-Sandbox-Incarnation"), DryRun: options.DryRun}
}

type revisionReply struct {
	Revision uint64         `json:"revision"`
	Policy   *policy.Policy `json:"policy"`
	Remarks
}

func (s *fastSandbox) getPolicy(w http.ResponseWriter, r *http.Request) error {
	now, err := s.registry.Policy(targetOf(r, Options{}))
	if err != nil {
		return err
	}
	return reply(w, http.StatusOK, revisionReply{Revision: now.Number, Policy: now.Policy})
}

type replaceRequest struct {
	Policy   json.RawMessage `json:"policy"`
	Expected *uint64         `json:"expectedRevision"`
	Revision uint64          `json:"revision"` // so that the reply to a GET can be edited and put back
}

// ReadReplacement reads the body of a request that replaces a policy. parse reads the field "policy".
func ReadReplacement(w http.ResponseWriter, r *http.Request, parse func(json.RawMessage) (*policy.Policy, error)) (with subjects.Replacement, err error) {
	body, err := readJSON[replaceRequest](w, r, policy.KnownFields)
	if err != nil {
		return with, err
	}
	with.Expected = body.Expected
	if body.Revision != 0 {
		if body.Expected != nil && *body.Expected != body.Revision {
			return with, Invalid("revision and expectedRevision disagree")
		}
		with.Expected = &body.Revision
	}
	if with.Policy, err = parse(body.Policy); err != nil {
		return with, Invalid("policy: %w", err)
	}
	return with, nil
}

func (s *fastSandbox) putPolicy(w http.ResponseWriter, r *http.Request, options Options) error {
	with, err := ReadReplacement(w, r, policy.ParseFieldLenient)
	if err != nil {
		return err
	}
	with.DropEstablished = options.DropEstablished
	now, created, err := s.registry.Replace(r.Context(), targetOf(r, options), with)
	if err != nil {
		return err
	}
	return reply(w, createdOrOK(created), revisionReply{now.Number, now.Policy, options.Remarks(now.Warnings...)})
}

func createdOrOK(created bool) int {
	if created {
		return http.StatusCreated
	}
	return http.StatusOK
}

func (s *fastSandbox) deletePolicy(w http.ResponseWriter, r *http.Request, options Options) error {
	reset := subjects.Replacement{Policy: policy.DenyAll, MustExist: true, DropEstablished: options.DropEstablished}
	now, _, err := s.registry.Replace(r.Context(), targetOf(r, options), reset)
	if err != nil {
		return err
	}
	return deleted(w, options, now.Warnings...)
}
