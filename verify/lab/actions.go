package lab

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/url"
)

// The Sandbox Actions protocol.
const (
	ActionsVersion = "sandbox.fast.io/actions/v1"
	ActionsPath    = "/_fastlet/v1/actions"
	StatusPath     = ActionsPath + "/status"

	RuntimeReady   = "sandbox.runtime-ready"
	DataPlaneReady = "sandbox.data-plane-ready"
)

// Envelope is one call of the protocol. It is loose so that tests can spoil it.
type Envelope map[string]any

// With sets the field at the end of path, or leaves it out if value is nil.
func (e Envelope) With(value any, path ...string) Envelope {
	switch field := path[0]; {
	case len(path) > 1:
		inner, ok := e[field].(Envelope)
		if !ok {
			inner = Envelope{}
		}
		e[field] = inner.With(value, path[1:]...)
	case value == nil:
		delete(e, field)
	default:
		e[field] = value
	}
	return e
}

// Envelope has all that the Fastlet sends for any operation.
func (s *Sandbox) Envelope(operation string) Envelope {
	return Envelope{
		"apiVersion":   ActionsVersion,
		"operation":    operation,
		"invocationId": fmt.Sprintf("%s/%s/%d", operation, s.Fence.RuntimeInstanceID, s.Generation),
		"sandbox":      Envelope{"uid": s.UID, "name": s.UID, "namespace": "lab"},
		"revision": Envelope{
			"specGeneration": s.Generation, "routeGeneration": 1,
			"runtimeInstanceId": s.Fence.RuntimeInstanceID, "attachmentId": s.Fence.AttachmentID,
		},
		"attachment": Envelope{"network": Envelope{
			"ip": s.IP, "gateway": s.lab.Gateway(), "privateCidr": s.lab.layout.slots.String(), "hostVeth": s.Veth,
		}},
	}
}

// BindingEnvelope is a SET_BINDING, with a null input if policy is nil.
func (s *Sandbox) BindingEnvelope(policy *string) Envelope {
	return s.Envelope("SET_BINDING").With(Envelope{"input": policy}, "binding")
}

// HookEnvelope is a LIFECYCLE_HOOK.
func (s *Sandbox) HookEnvelope(name string) Envelope {
	sequence := 1
	if name == DataPlaneReady {
		sequence = 2
	}
	return s.Envelope("LIFECYCLE_HOOK").With(Envelope{"name": name, "sequence": sequence}, "hook")
}

// Act sends one envelope, once.
func (l *Lab) Act(envelope Envelope) Reply { return l.API.Call(http.MethodPost, ActionsPath, envelope) }

// SetBinding sends one SET_BINDING.
func (s *Sandbox) SetBinding(policy string) Reply { return s.lab.Act(s.BindingEnvelope(&policy)) }

// SetNullBinding sends one SET_BINDING with a null input.
func (s *Sandbox) SetNullBinding() Reply { return s.lab.Act(s.BindingEnvelope(nil)) }

// Hook sends one LIFECYCLE_HOOK.
func (s *Sandbox) Hook(name string) Reply { return s.lab.Act(s.HookEnvelope(name)) }

// RemoveBinding sends one REMOVE_BINDING.
func (s *Sandbox) RemoveBinding() Reply { return s.lab.Act(s.Envelope("REMOVE_BINDING")) }

// Activate sends the binding and both hooks, each of which has to succeed.
func (s *Sandbox) Activate(policy string) *Sandbox {
	s.lab.t.Helper()
	s.SetBinding(policy).OK()
	s.Hook(RuntimeReady).OK()
	s.Hook(DataPlaneReady).OK()
	return s
}

// PolicyPath is the route of the sandbox's policy.
func (s *Sandbox) PolicyPath() string { return "/policy/" + url.PathEscape(s.UID) }

// PutPolicy replaces the policy as the OpenSandbox server does.
func (s *Sandbox) PutPolicy(policy string) Reply { return s.putPolicy("", policy) }

// PutPolicyDropping is PutPolicy that also ends the open flows which the policy forbids.
func (s *Sandbox) PutPolicyDropping(policy string) Reply {
	return s.putPolicy("?dropEstablished=true", policy)
}

func (s *Sandbox) putPolicy(query, policy string) Reply {
	return s.lab.API.Call(http.MethodPut, s.PolicyPath()+query, map[string]json.RawMessage{"policy": []byte(policy)})
}
