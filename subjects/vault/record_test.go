package vault

import (
	"bytes"
	"errors"
	"os"
	"strings"
	"testing"

	"fastlet-egress/internal/credentials"
	"fastlet-egress/subjects/state"
	"fastlet-egress/subjects/store"
)

// fixture returns a file as a released version wrote it. Those files never change.
func fixture(t testing.TB, name string) []byte {
	t.Helper()
	data, err := os.ReadFile("testdata/v1/" + name)
	if err != nil {
		t.Fatal(err)
	}
	return data
}

func TestFormatsAreReadAndWritten(t *testing.T) {
	fence := state.Fence{Incarnation: "rt-1", Attachment: "sha256:c0de"}
	record, err := Decode(fixture(t, "a.json"))
	if err != nil || record.Fence != fence {
		t.Fatalf("%+v, %v", record, err)
	}
	compiled, err := credentials.Compile(record.Document, record.Revision, credentials.Options{})
	if err != nil || !compiled.Binds(true, "api.example.org") {
		t.Fatalf("the vault does not bind its host: %v", err)
	}
	files := &store.Memory{}
	s := NewStore(files)
	if err := errors.Join(s.Save("a", RecordOf(compiled, fence)), s.Seal("a", fence)); err != nil {
		t.Fatal(err)
	}
	for _, name := range []string{"a.json", "a.json.sealed"} {
		if got, _ := files.Read(name); !bytes.Equal(got, fixture(t, name)) {
			t.Errorf("%s:\n%swant\n%s", name, got, fixture(t, name))
		}
	}
	if !s.Sealed("a", fence) || s.Sealed("a", state.Fence{Incarnation: "rt-2"}) || s.Sealed("b", fence) {
		t.Error("the seal does not hold for exactly its UID and fence")
	}
}

func FuzzDecode(f *testing.F) {
	good := string(fixture(f, "a.json"))
	for _, seed := range []string{good, good[:130], `{"v":2}`, strings.Replace(good, `"revision":3`, `"s3cret":3`, 1), strings.Replace(good, `"s3cret"`, `["s3cret"]`, 1)} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		record, err := Decode([]byte(text))
		if err != nil {
			if !errors.Is(err, ErrCorrupt) && !errors.Is(err, ErrUnknownVersion) || strings.Contains(text, `"value":"s3cret"`) && strings.Count(text, "s3cret") == 1 && strings.Contains(err.Error(), "s3cret") {
				t.Fatal(err)
			}
			return
		}
		first, err := record.Encode()
		if err != nil {
			return // too large
		}
		again, err := Decode(first)
		if second, _ := again.Encode(); err != nil || !bytes.Equal(first, second) {
			t.Fatalf("%s came back as %s, %v", first, second, err)
		}
	})
}
