package api

import (
	"errors"
	"path/filepath"
	"strings"
	"testing"
	"unicode"

	"fastlet-egress/internal/policy"
	"fastlet-egress/subjects"
	"fastlet-egress/subjects/state"
	"fastlet-egress/subjects/store"
)

// readEnvelope goes as far as the handler does before it calls the registry.
func readEnvelope(data []byte) (e envelope, b subjects.Binding, err error) {
	if err = policy.DecodeJSON(data, &e, policy.AnyFields); err == nil {
		err = e.check()
	}
	if err == nil && e.Operation == setBinding {
		b = e.binding()
		err = b.Invalid
	}
	return e, b, err
}

func FuzzEnvelope(f *testing.F) {
	const head = `{"apiVersion":"` + ActionsVersion + `","sandbox":{"uid":"3b9d-71","name":"build","namespace":"team"},` +
		`"revision":{"runtimeInstanceId":"rt-1","attachmentId":"sha256:c0de"},`
	const slot = `"attachment":{"network":{"ip":"172.30.0.4","gateway":"172.30.0.1","privateCidr":"172.30.0.0/24","hostVeth":"fh01"}},`
	for _, seed := range []string{
		head + slot + `"operation":"SET_BINDING","binding":{"input":"{\"defaultAction\":\"allow\"}"}}`,
		head + slot + `"operation":"SET_BINDING","binding":{"input":null}}`,
		head + `"operation":"SET_BINDING","binding":{"input":null}}`,
		head + `"operation":"LIFECYCLE_HOOK","hook":{"name":"sandbox.data-plane-ready"}}`,
		head + `"operation":"POLICY_EXPORT","snapshot":{"path":"/snapshots/a","seal":false}}`,
		head + `"operation":"REMOVE_BINDING","sandbox":{"uid":"../\u0000"},"owner":{}}`,
		"", "null", "[]",
	} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		e, b, err := readEnvelope(data)
		if err != nil {
			if line := oneLine(err.Error()); line == "" || len(line) > 1024 || strings.ContainsFunc(line, unicode.IsControl) {
				t.Fatalf("the refusal is no short line: %q", line)
			}
			return
		}
		uid := e.Sandbox.UID
		if !filepath.IsLocal(uid) || filepath.Base(uid) != uid || len(uid) > maxUIDSize || strings.ContainsFunc(uid, unicode.IsControl) {
			t.Fatalf("the UID %q is no plain file name", uid)
		}
		if fence := e.fence(); fence.Incarnation == "" || fence.Attachment == "" {
			t.Fatalf("half a fence: %+v", fence)
		}
		if b.Input == nil && b.Network == (state.Network{}) {
			return
		}
		if err := errors.Join(b.Network.Check(), survivesARestart(b)); err != nil {
			t.Fatalf("%+v: %v", b, err)
		}
	})
}

// survivesARestart fails if a replay of the binding would not match its stored record.
func survivesARestart(b subjects.Binding) error {
	records := store.New(&store.Memory{})
	want := state.Record{
		Portable: state.Portable{Fence: b.Fence, Revision: 1, Policy: policy.DenyAll},
		Local:    state.Local{Name: b.Name, Namespace: b.Namespace, Network: b.Network},
	}
	if err := records.Save(b.UID, want); err != nil {
		return err
	}
	got, err := records.Load(b.UID)
	if err == nil && (got.Fence != want.Fence || got.Local != want.Local) {
		err = errors.New("the record reads back changed")
	}
	return err
}
