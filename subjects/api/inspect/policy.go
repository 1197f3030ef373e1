package inspect

import (
	"encoding/json"
	"net/http"

	"fastlet-egress/internal/policy"
	"fastlet-egress/subjects"
	"fastlet-egress/subjects/api"
)

// SubjectPolicy is a subject's own policy. Unlike the routes of OpenSandbox, those that return it are the same in both profiles.
type SubjectPolicy struct {
	UID      string          `json:"uid"`
	Revision uint64          `json:"revision"`
	Policy   json.RawMessage `json:"policy"`
}

// PolicyChange is the policy after a change.
type PolicyChange struct {
	SubjectPolicy
	Previous json.RawMessage `json:"previous,omitempty"`           // absent after a null binding
	Dropped  *int            `json:"droppedEstablished,omitempty"` // about how many TCP flows ended
	api.Remarks

	// Effect is set for an amendment.
	Effect *Effect `json:"effect,omitempty"`
}

// AmendRequest asks for one target to be allowed or denied.
type AmendRequest struct {
	Action   policy.Action `json:"action"`
	Target   string        `json:"target"` // as policy.ParseAmendment reads it
	Expected *uint64       `json:"expectedRevision,omitempty"`
}

// policyRoutes adds the routes with which a policy is learnt, tried and changed.
func (p Parts) policyRoutes(mux *http.ServeMux) {
	mux.Handle("GET "+Prefix+"subjects/{who}/policy", route(p.getPolicy))
	mux.Handle("PUT "+Prefix+"subjects/{who}/policy", change(p.setPolicy, api.DropEstablished))
	mux.Handle("PATCH "+Prefix+"subjects/{who}/policy", change(p.amendPolicy, api.DropEstablished))
	mux.Handle("GET "+Prefix+"suggest", route(p.suggest, "subject", "dialect", "ports", "wildcards"))
	mux.Handle("POST "+Prefix+"preview", routeWithBody(p.preview, "subject"))
	mux.Handle("GET "+Prefix+"uses", route(p.uses, "subject", "after"))
}

func textOf(p *policy.Policy) json.RawMessage {
	if p == nil {
		return nil
	}
	return json.RawMessage(p.String())
}

func (p Parts) getPolicy(r *http.Request) (SubjectPolicy, error) {
	d, err := p.Registry.Find(r.PathValue("who"))
	if err == nil && d.Rules.Policy == nil {
		err = subjects.ErrNoPolicy
	}
	return SubjectPolicy{d.UID, d.Revision, textOf(d.Rules.Policy)}, err
}

// policyParser reads the field "policy" of a request. Only a sidecar takes more than policy.MaxSize.
func policyParser(pod *policy.Pod) func(json.RawMessage) (*policy.Policy, error) {
	return func(raw json.RawMessage) (*policy.Policy, error) {
		if pod.Sidecar && len(raw) > policy.MaxSize {
			return policy.ParseLenient(raw)
		}
		return policy.ParseFieldLenient(raw)
	}
}

func (p Parts) setPolicy(w http.ResponseWriter, r *http.Request, options api.Options) (PolicyChange, error) {
	d, err := p.Registry.Find(r.PathValue("who"))
	if err != nil {
		return PolicyChange{}, err
	}
	with, err := api.ReadReplacement(w, r, policyParser(d.Rules.Pod))
	if err != nil {
		return PolicyChange{}, err
	}
	if err := p.checkSize(d.Rules.Pod, with.Policy); err != nil {
		return PolicyChange{}, err
	}
	reply, _, err := p.replace(r, d, with, options)
	return reply, err
}

func (p Parts) amendPolicy(w http.ResponseWriter, r *http.Request, options api.Options) (PolicyChange, error) {
	d, err := p.Registry.Find(r.PathValue("who"))
	if err != nil {
		return PolicyChange{}, err
	}
	body, err := api.ReadJSON[AmendRequest](w, r)
	if err != nil {
		return PolicyChange{}, err
	}
	amendment, err := policy.ParseAmendment(body.Action, body.Target)
	if err != nil {
		return PolicyChange{}, api.Invalid("%w", err)
	}
	amend := func(current policy.Evaluator) (*policy.Policy, error) {
		next, err := current.Policy.Amend(amendment)
		if err != nil {
			return nil, api.Invalid("%w", err)
		}
		if next == current.Policy {
			return next, nil
		}
		return next, p.checkSize(current.Pod, next)
	}
	reply, now, err := p.replace(r, d, subjects.Replacement{Edit: amend, Expected: body.Expected}, options)
	if err != nil {
		return reply, err
	}
	d.Rules.Policy = now
	reply.Effect = new(Case{Subject: d, Exceptions: p.Exceptions, Resolve: p.resolve}.effectOf(r.Context(), amendment))
	return reply, nil
}

func (p Parts) checkSize(pod *policy.Pod, next *policy.Policy) error {
	if pod.Sidecar {
		return api.CheckRuleCount(next, p.MaxRules)
	}
	if size := len(next.String()); size > policy.MaxSize {
		return api.Invalid("policy: a policy has at most %d bytes, and this would have %d", policy.MaxSize, size)
	}
	return nil
}

func (p Parts) replace(r *http.Request, d subjects.Description, with subjects.Replacement, options api.Options) (PolicyChange, *policy.Policy, error) {
	if options.DropEstablished && d.Rules.Pod.NamesOnly {
		return PolicyChange{}, nil, api.ErrNamesOnly
	}
	with.DropEstablished = options.DropEstablished
	now, _, err := p.Registry.Replace(r.Context(), subjects.Target{UID: d.UID, DryRun: options.DryRun}, with)
	if err != nil {
		return PolicyChange{}, nil, err
	}
	if d.State != subjects.Active {
		now.Warnings = append(now.Warnings, "the sandbox is "+string(d.State)+", so nothing passes until it is active")
	}
	reply := PolicyChange{
		SubjectPolicy: SubjectPolicy{d.UID, now.Number, textOf(now.Policy)},
		Previous:      textOf(now.Previous), Remarks: options.Remarks(now.Warnings...),
	}
	if options.DropEstablished && !options.DryRun {
		reply.Dropped = &now.Ended
	}
	return reply, now.Policy, nil
}
