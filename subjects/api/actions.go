package api

import (
	"context"
	"crypto/rand"
	"net/http"
	"strings"

	"go.uber.org/zap"
	"golang.org/x/time/rate"

	"fastlet-egress/internal/budget"
	"fastlet-egress/internal/policy"
	"fastlet-egress/subjects"
	"fastlet-egress/subjects/configs"
	"fastlet-egress/subjects/state"
)

// maxListedUIDs keeps the status within the 32 KiB that the Fastlet reads of it.
const maxListedUIDs = 100

// fastSandbox serves the fast-sandbox profile.
type fastSandbox struct {
	registry      *subjects.Registry
	caFingerprint string
	instanceID    string
	log           *zap.Logger
	refusals      *rate.Limiter // the Fastlet repeats a refused call every second, for ever
}

// FastSandboxParts are what the routes of the fast-sandbox profile work with.
type FastSandboxParts struct {
	Registry *subjects.Registry
	Configs  *configs.Set

	// CAFingerprint is that of the certificate authority, or empty.
	CAFingerprint string

	// Operator adds the routes of the commands.
	Operator func(*http.ServeMux)

	Memory *budget.Account
	Log    *zap.Logger
}

// FastSandbox returns the routes of the fast-sandbox profile.
func FastSandbox(parts FastSandboxParts) http.Handler {
	s := &fastSandbox{parts.Registry, parts.CAFingerprint, "egress-" + strings.ToLower(rand.Text()), parts.Log, rate.NewLimiter(1, 20)}
	mux := http.NewServeMux()
	mux.Handle("GET /_fastlet/v1/actions/status", handler(s.status))
	mux.Handle("POST /_fastlet/v1/actions", changing(s.action))
	mux.Handle("GET /healthz", probe(s.registry.Status, state.Enforcing, s.caFingerprint))
	mux.Handle("GET /policy/{uid}", handler(s.getPolicy))
	mux.Handle("PUT /policy/{uid}", changing(s.putPolicy, DropEstablished))
	mux.Handle("DELETE /policy/{uid}", changing(s.deletePolicy, DropEstablished))
	mux.Handle("/policy", http.RedirectHandler("/policy/", http.StatusPermanentRedirect))
	configRoutes(mux, parts.Configs)
	s.vaultRoutes(mux)
	parts.Operator(mux)
	return checkSubjectPath(checkConfigPath(limitMemory(parts.Memory, mux)))
}

type status struct {
	APIVersion          string   `json:"apiVersion"`
	Ready               bool     `json:"ready"`
	InstanceID          string   `json:"instanceId"`
	Message             string   `json:"message,omitempty"`
	PolicyTransfer      bool     `json:"policyTransfer"`
	TemplateStateExport bool     `json:"templateStateExport"`
	DegradedPolicies    []string `json:"degradedPolicies,omitempty"`

	VaultTransfer  bool     `json:"vaultTransfer,omitempty"`
	DegradedVaults []string `json:"degradedVaults,omitempty"`
	CAFingerprint  string   `json:"mitmCaFingerprint,omitempty"`
	CADown         bool     `json:"mitmCaDown,omitempty"`
	CAError        string   `json:"mitmCaError,omitempty"`
}

func (s *fastSandbox) status(w http.ResponseWriter, _ *http.Request) error {
	first := func(uids []string) []string { return uids[:min(len(uids), maxListedUIDs)] }
	vaults := s.registry.Vaults()
	now := status{
		APIVersion: ActionsVersion, Ready: true, InstanceID: s.instanceID, PolicyTransfer: true, TemplateStateExport: true,
		DegradedPolicies: first(s.registry.Degraded()), DegradedVaults: first(s.registry.DegradedVaults()),
		VaultTransfer: vaults.Dir != "", CAFingerprint: s.caFingerprint,
	}
	if err := vaults.CheckCA(); err != nil {
		now.CADown, now.CAError = true, oneLine(err.Error())
	}
	if err := s.registry.Status().Require(state.Serving); err != nil {
		now.Ready, now.Message = false, oneLine(err.Error())
	}
	return reply(w, http.StatusOK, now)
}

func (s *fastSandbox) action(w http.ResponseWriter, r *http.Request, options Options) error {
	e, err := readJSON[envelope](w, r, policy.AnyFields)
	var warnings []string
	if err == nil {
		warnings, err = s.perform(r.Context(), &e, options)
	}
	if err == nil {
		return reply(w, http.StatusOK, options.Remarks(warnings...))
	}
	// The Fastlet ignores the body, so the log is the one place where a person sees why.
	if !options.DryRun && s.refusals.Allow() {
		s.log.Warn("a call of the Fastlet failed", zap.String("operation", clip(string(e.Operation))),
			zap.String("subject", clip(e.Sandbox.UID)), zap.Int("status", statusOf(err)), zap.Error(err))
	}
	return err
}

// clip bounds text that has not been checked.
func clip(text string) string { return text[:min(len(text), maxUIDSize)] }

func (s *fastSandbox) perform(ctx context.Context, e *envelope, options Options) (warnings []string, err error) {
	if err := e.check(); err != nil {
		return nil, Invalid("%w", err)
	}
	if options.DryRun {
		return s.rehearse(ctx, e)
	}
	switch e.Operation {
	case setBinding:
		return s.registry.Bind(ctx, e.binding())
	case lifecycleHook:
		return nil, s.hook(ctx, e, s.registry.Activate)
	case removeBinding:
		return nil, s.registry.Remove(e.Sandbox.UID, e.fence())
	case policyExport:
		return nil, s.registry.Export(ctx, e.transfer(), e.seals())
	case policyImport:
		return nil, s.registry.Import(ctx, e.transfer())
	case vaultExport:
		return nil, s.registry.Vaults().Export(ctx, e.transfer(), e.seals())
	case vaultImport:
		return nil, s.registry.Vaults().Import(ctx, e.transfer())
	}
	return nil, unknownOperation(e)
}

// rehearse is the dry run of perform.
func (s *fastSandbox) rehearse(ctx context.Context, e *envelope) (warnings []string, err error) {
	switch e.Operation {
	case setBinding:
		return s.registry.CheckBind(ctx, e.binding())
	case lifecycleHook:
		return nil, s.hook(ctx, e, s.registry.CheckActivate)
	case removeBinding:
		return nil, nil // a removal is never refused
	case policyExport, vaultExport:
		return nil, s.registry.CheckExport(ctx, e.transfer())
	case policyImport:
		return nil, s.registry.CheckImport(ctx, e.transfer())
	case vaultImport:
		return nil, s.registry.Vaults().CheckImport(ctx, e.transfer())
	}
	return nil, unknownOperation(e)
}

func unknownOperation(e *envelope) error {
	return Invalid("operation: %s is not an operation of %s", policy.Quote(string(e.Operation)), ActionsVersion)
}

func (s *fastSandbox) hook(ctx context.Context, e *envelope, activate func(context.Context, string, state.Fence) error) error {
	switch e.Hook.Name {
	case runtimeReady:
		return s.registry.Confirm(ctx, e.Sandbox.UID, e.fence())
	case dataPlaneReady:
		return activate(ctx, e.Sandbox.UID, e.fence())
	}
	return Invalid("hook.name: want %q or %q, got %s", runtimeReady, dataPlaneReady, policy.Quote(string(e.Hook.Name)))
}
