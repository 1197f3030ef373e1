package store

import (
	"errors"
	"flag"
	"maps"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"pgregory.net/rapid"

	"fastlet-egress/internal/policy"
	"fastlet-egress/subjects/leases"
	"fastlet-egress/subjects/state"
)

// Properties run on one seed unless -rapid.seed says otherwise.
func init() {
	check(flag.Set("rapid.seed", "1"))
	check(flag.Set("rapid.nofailfile", "true"))
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

// The files in testdata/v1 are what released versions wrote. They never change.
var (
	fixtures = &Disk{"testdata/v1"}

	fence = state.Fence{Incarnation: "rt-1", Attachment: "sha256:c0de"}
	slot  = state.Network{
		Addr: netip.MustParseAddr("172.30.0.4"), Gateway: netip.MustParseAddr("172.30.0.1"), Net: netip.MustParsePrefix("172.30.0.0/24"), HostVeth: "fh01",
	}
	ours = state.Record{
		Portable: state.Portable{Fence: fence, Revision: 3, Policy: policy.MustParse(`{"egress":[{"action":"allow","target":"pypi.org"}]}`)},
		Local: state.Local{
			Name: "build-42", Namespace: "team-a", Network: slot, Device: state.Device{Index: 7, MAC: "02:00:00:00:00:07"},
			Input: "5d41402abc4b2a76b9719d911017c592", Ready: true, Sealed: true, Degraded: true, DropEstablished: true,
		},
	}
	theirs = state.Record{Portable: state.Portable{Fence: fence, Revision: 3, Policy: policy.DenyAll}}
)

func fixture(name string) string { return string(must(fixtures.Read(name))) }

func same(a, b state.Record) bool {
	return a.Fence == b.Fence && a.Revision == b.Revision && a.Local == b.Local && a.Policy.String() == b.Policy.String()
}

func uids(listed map[string]time.Time, err error) string {
	return strings.Join(slices.Sorted(maps.Keys(must(listed, err))), " ")
}

func TestStoredFormatsAreRead(t *testing.T) {
	s := New(fixtures)
	for uid, want := range map[string]state.Record{"ours": ours, "opensandbox": theirs} {
		if got, err := s.Load(uid); err != nil || !same(got, want) {
			t.Errorf("%s: %+v, %v", uid, got, err)
		}
	}
	book, header, err := leases.NewQuota(nil).Decode("ours", time.Minute, must(s.OpenBook("ours")), time.Date(2026, 3, 4, 5, 6, 0, 0, time.UTC))
	if addresses, aliases := book.Size(); err != nil || addresses != 2 || aliases != 1 || header.RuntimeInstanceID != fence.Incarnation {
		t.Errorf("the book has %d addresses and %d aliases under %+v: %v", addresses, aliases, header, err)
	}
	if records, marks := uids(s.Records()), uids(s.Quarantined()); records != "opensandbox ours" || marks != "ours" {
		t.Errorf("records of %q, marks of %q", records, marks)
	}
}

func TestStoredFormatsAreWritten(t *testing.T) {
	dir := t.TempDir()
	s := New(must(OpenDisk(dir)))
	check(errors.Join(
		s.Save("ours", ours), s.SetQuarantined("ours", true),
		must(NewSnapshot(filepath.Join(dir, "opensandbox.json"), "")).Write(theirs.Portable),
	))
	for _, name := range []string{"ours.json", "opensandbox.json", "quarantine/ours.json"} {
		if got := string(must(os.ReadFile(filepath.Join(dir, name)))); got != fixture(name) {
			t.Errorf("%s:\n%s\nwant\n%s", name, got, fixture(name))
		}
		if mode := must(os.Stat(filepath.Join(dir, name))).Mode(); mode != 0o600 {
			t.Errorf("%s has mode %v", name, mode)
		}
	}
}

func TestUnreadableRecords(t *testing.T) {
	good := fixture("ours.json")
	for _, c := range []struct{ old, new, want string }{
		{`{"v":1,"inc`, `{"v":2,"inc`, "v: format 2"},
		{`{"v":1,"inc`, `{"inc`, "v: format 0"},
		{`{"v":1,"name`, `{"v":2,"name`, "fastletEgress.v: format 2"},
		{`"revision":3`, `"revision":0`, "revision"},
		{`"revision":3`, `"revision":9007199254740993`, "revision"},
		{`"policy":`, `"policy":null,"other":`, "policy: want an object"},
		{`"policy":`, `"other":`, "policy: want an object"},
		{`"policy":`, `"policy":{"sandbox_config_id":"a"},"other":`, "not the name of one"},
		{`"allow","target":"pypi.org"`, `"deny","target":"pypi.org:443"`, "policy: egress[0].target"},
		{"172.30.0.4", "172.30.4", "172.30.4"},
	} {
		record, err := decodeRecord([]byte(strings.Replace(good, c.old, c.new, 1)))
		if !errors.Is(err, ErrUnreadable) || !strings.Contains(err.Error(), c.want) || record != (state.Record{}) {
			t.Errorf("with %s: %+v, %v; want %s", c.new, record, err, c.want)
		}
	}
	for size := range len(good) {
		if _, err := decodeRecord([]byte(good[:size])); !errors.Is(err, ErrUnreadable) {
			t.Fatalf("torn after %d bytes: %v", size, err)
		}
	}
}

func TestRecordsComeBackAsSaved(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		text, flag := func() string { return rapid.String().Draw(t, "text") }, func() bool { return rapid.Bool().Draw(t, "flag") }
		want := state.Record{
			Portable: state.Portable{Fence: state.Fence{Incarnation: text(), Attachment: text()}, Revision: rapid.Uint64Range(1, maxRevision).Draw(t, "revision"), Policy: policy.MustParse(rapid.SampledFrom([]string{
				"", `{"defaultAction":"allow","egress":[{"target":"*.Bücher.test"},{"ports":[25]}]}`, `{"allow_out":[]}`, `{"deny_out":null}`, `{"dns":null}`,
			}).Draw(t, "policy"))},
			Local: state.Local{
				Name: text(), Namespace: text(), Network: rapid.SampledFrom([]state.Network{{}, slot, {Addr: slot.Addr}}).Draw(t, "network"),
				Device: state.Device{Index: rapid.Int().Draw(t, "index"), MAC: text()},
				Input:  text(), Ready: flag(), Sealed: flag(), Degraded: flag(), DropEstablished: flag(),
			},
		}
		s := New(&Memory{})
		check(s.Save("a", want))
		if got := must(s.Load("a")); !same(got, want) || got.Policy.DefaultAllow() != want.Policy.DefaultAllow() {
			t.Fatalf("%+v came back as %+v", want, got)
		}
	})
}

func FuzzRecord(f *testing.F) {
	f.Add(fixture("ours.json"))
	f.Add(fixture("opensandbox.json"))
	f.Fuzz(func(t *testing.T, text string) {
		record, err := decodeRecord([]byte(text))
		if err != nil {
			if !errors.Is(err, ErrUnreadable) || record != (state.Record{}) {
				t.Fatalf("%+v, %v", record, err)
			}
			return
		}
		_ = record.Network.Check() // must not panic
		if again, err := decodeRecord(must(encodeRecord(record.Portable, &record.Local))); err != nil || !same(again, record) {
			t.Fatalf("%+v came back as %+v, %v", record, again, err)
		}
	})
}
