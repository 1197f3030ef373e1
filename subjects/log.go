package subjects

import (
	"context"
	"errors"
	"fmt"

	"go.uber.org/zap"

	"fastlet-egress/internal/events"
	"fastlet-egress/internal/policy"
	"fastlet-egress/subjects/state"
)

// logf writes the lines that OpenSandbox's scripts search for, so their wording is fixed.
func (r *Registry) logf(uid, format string, args ...any) {
	r.parts.Log.Info("subject s-"+uid+": "+fmt.Sprintf(format, args...), r.subjectFields(uid)...)
}

// subjectFields adds the sandbox's name and namespace to its UID, while the subject is bound.
func (r *Registry) subjectFields(uid string) []zap.Field {
	var id events.Identity
	if s := r.view().Subject(uid); s != nil {
		id = events.Identity{Name: s.Name, Namespace: s.Namespace}
	}
	return events.SubjectFields(uid, id)
}

func (r *Registry) logWarnings(uid string, warnings []string) {
	if len(warnings) > 0 {
		r.parts.Log.Warn("subject s-"+uid+": some rules have no effect", append(r.subjectFields(uid), zap.Strings("warnings", warnings))...)
	}
}

// logPodPolicy writes the events that OpenSandbox's sidecar is known by.
func (r *Registry) logPodPolicy(event string, p *policy.Policy) {
	if !r.view().Pod.Sidecar {
		return
	}
	byDefault := policy.Deny
	if p.DefaultAllow() {
		byDefault = policy.Allow
	}
	r.parts.Log.Info("policy in force", zap.String("opensandbox.event", event), zap.String("egress.default", string(byDefault)), zap.Int("rules", p.Len()))
}

// logFailure logs the failure of background work, unless it failed because we are stopping.
func (r *Registry) logFailure(what string, err error) {
	if err != nil && !errors.Is(err, context.Canceled) && !errors.Is(err, state.ErrStopping) {
		r.parts.Log.Error(what, zap.Error(err))
	}
}
