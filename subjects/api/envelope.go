package api

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"unicode"
	"unicode/utf8"

	"fastlet-egress/internal/policy"
	"fastlet-egress/subjects"
	"fastlet-egress/subjects/state"
)

// ActionsVersion is the one version of the Sandbox Actions protocol that we speak.
const ActionsVersion = "sandbox.fast.io/actions/v1"

const (
	maxUIDSize  = 128
	maxTextSize = 1024 // of the other texts that we store
)

type operation string

const (
	setBinding    operation = "SET_BINDING"
	lifecycleHook operation = "LIFECYCLE_HOOK"
	removeBinding operation = "REMOVE_BINDING"
	policyExport  operation = "POLICY_EXPORT"
	policyImport  operation = "POLICY_IMPORT"
	vaultExport   operation = "VAULT_EXPORT"
	vaultImport   operation = "VAULT_IMPORT"
)

type hook string

const (
	runtimeReady   hook = "sandbox.runtime-ready"
	dataPlaneReady hook = "sandbox.data-plane-ready"
)

// envelope holds the fields of a call that we act on. The Fastlet may add others.
type envelope struct {
	APIVersion string    `json:"apiVersion"`
	Operation  operation `json:"operation"`
	Sandbox    struct {
		UID       string `json:"uid"`
		Name      string `json:"name"`
		Namespace string `json:"namespace"`
	} `json:"sandbox"`
	Revision struct {
		RuntimeInstanceID string `json:"runtimeInstanceId"`
		AttachmentID      string `json:"attachmentId"`
	} `json:"revision"`
	Attachment struct {
		Network network `json:"network"`
	} `json:"attachment"`
	Binding struct {
		Input json.RawMessage `json:"input"`
	} `json:"binding"`
	Hook struct {
		Name hook `json:"name"`
	} `json:"hook"`
	Snapshot struct {
		Path string `json:"path"`
		Seal *bool  `json:"seal"`
	} `json:"snapshot"`
	Owner *json.RawMessage `json:"owner"`
}

type network struct {
	IP          string `json:"ip"`
	Gateway     string `json:"gateway"`
	PrivateCIDR string `json:"privateCidr"`
	HostVeth    string `json:"hostVeth"`
}

// check covers what every operation needs.
func (e *envelope) check() error {
	switch {
	case e.APIVersion != ActionsVersion:
		return fmt.Errorf("apiVersion: want %q, got %s", ActionsVersion, policy.Quote(e.APIVersion))
	case e.Owner != nil:
		return errors.New("owner: belongs to version 2 of the protocol")
	}
	if err := checkUID(e.Sandbox.UID); err != nil {
		return fmt.Errorf("sandbox.uid: %w", err)
	}
	return cmp.Or(checkFencePart("runtimeInstanceId", e.Revision.RuntimeInstanceID), checkFencePart("attachmentId", e.Revision.AttachmentID))
}

func checkFencePart(field, text string) error {
	if strings.TrimSpace(text) == "" {
		return fmt.Errorf("revision.%s: required", field)
	}
	return checkLength("revision."+field, text)
}

func checkLength(field, text string) error {
	if len(text) > maxTextSize {
		return fmt.Errorf("%s: at most %d bytes, got %d", field, maxTextSize, len(text))
	}
	return nil
}

// checkUID makes sure that a UID can be a file name and a part of a log line.
func checkUID(uid string) error {
	switch {
	case strings.TrimSpace(uid) == "":
		return errors.New("required")
	case len(uid) > maxUIDSize:
		return fmt.Errorf("at most %d bytes, got %d", maxUIDSize, len(uid))
	case uid == "." || uid == ".." || strings.ContainsAny(uid, `/\`) || strings.ContainsFunc(uid, unicode.IsControl) || !utf8.ValidString(uid):
		return fmt.Errorf("%s: must be UTF-8 without slashes and control characters, and more than one or two dots", policy.Quote(uid))
	}
	return nil
}

func (e *envelope) fence() state.Fence {
	return state.Fence{Incarnation: e.Revision.RuntimeInstanceID, Attachment: e.Revision.AttachmentID}
}

// binding returns even an invalid binding, because that too says that its slot has a new tenant.
func (e *envelope) binding() subjects.Binding {
	b := subjects.Binding{UID: e.Sandbox.UID, Fence: e.fence(), Name: e.Sandbox.Name, Namespace: e.Sandbox.Namespace}
	var badInput, badNetwork error
	b.Input, badInput = parseInput(e.Binding.Input)
	if slot := e.Attachment.Network; b.Input != nil || badInput != nil || slot.IP != "" && slot.HostVeth != "" {
		if b.Network, badNetwork = slot.parse(); badNetwork != nil {
			badNetwork = fmt.Errorf("attachment.network.%w", badNetwork)
		}
	}
	b.Invalid = cmp.Or(checkLength("sandbox.name", b.Name), checkLength("sandbox.namespace", b.Namespace), badInput, badNetwork)
	return b
}

func parseInput(field json.RawMessage) (input *string, _ error) {
	switch {
	case len(field) == 0:
		return nil, errors.New("binding.input: required")
	case json.Unmarshal(field, &input) != nil:
		return nil, errors.New("binding.input: want a string that holds the policy, or null")
	case input != nil && len(*input) > policy.MaxSize:
		return nil, fmt.Errorf("binding.input: a policy has at most %d bytes, got %d", policy.MaxSize, len(*input))
	}
	return input, nil
}

func (n network) parse() (slot state.Network, err error) {
	slot.HostVeth = n.HostVeth
	if slot.Addr, err = netip.ParseAddr(n.IP); err != nil && n.IP != "" {
		return slot, fmt.Errorf("ip: %s is not an address", policy.Quote(n.IP))
	}
	if slot.Gateway, err = netip.ParseAddr(n.Gateway); err != nil && n.Gateway != "" {
		return slot, fmt.Errorf("gateway: %s is not an address", policy.Quote(n.Gateway))
	}
	if slot.Net, err = netip.ParsePrefix(n.PrivateCIDR); err != nil && n.PrivateCIDR != "" {
		return slot, fmt.Errorf("privateCidr: %s is not a CIDR", policy.Quote(n.PrivateCIDR))
	}
	return slot, slot.Check()
}

func (e *envelope) seals() bool { return e.Snapshot.Seal == nil || *e.Snapshot.Seal }

func (e *envelope) transfer() subjects.Transfer {
	return subjects.Transfer{UID: e.Sandbox.UID, Fence: e.fence(), Path: e.Snapshot.Path}
}
