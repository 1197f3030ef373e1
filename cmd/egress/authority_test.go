package main

import (
	"errors"
	"testing"

	"go.uber.org/zap"

	"fastlet-egress/internal/authority"
	"fastlet-egress/subjects/store"
)

func TestASidecarKeepsItsCA(t *testing.T) {
	files := &store.Memory{}
	fingerprint := func() string {
		t.Helper()
		ca, err := keepOwnCA(files, zap.NewNop())
		if err != nil {
			t.Fatal(err)
		}
		return ca.Fingerprint()
	}
	overwrite := func(text string) {
		t.Helper()
		if err := files.Write(ownCAFile, []byte(text), store.ProcessCrash); err != nil {
			t.Fatal(err)
		}
	}
	first := fingerprint()
	if fingerprint() != first {
		t.Error("a restart changes the CA")
	}

	overwrite(`{"v":1,"cert`)
	if second := fingerprint(); second == first || fingerprint() != second {
		t.Error("a damaged CA is not replaced by one that lasts")
	}

	overwrite(`{"v":2}`)
	_, err := keepOwnCA(files, zap.NewNop())
	if kept, _ := files.Read(ownCAFile); !errors.Is(err, authority.ErrUnknownVersion) || string(kept) != `{"v":2}` {
		t.Errorf("a later release's file: %v, and it now holds %d bytes", err, len(kept))
	}
}
