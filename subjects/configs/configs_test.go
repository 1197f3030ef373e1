package configs

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"

	"go.uber.org/zap"

	"fastlet-egress/subjects/store"
)

const first, second = `{"egress_ip":["192.0.2.1"]}`, `{"egress_ip":["192.0.2.2"]}`

// disk is a store.Files that can be made to refuse changes.
type disk struct {
	store.Memory
	failure error
}

func (d *disk) Write(name string, data []byte, durability store.Durability) error {
	if d.failure != nil {
		return d.failure
	}
	return d.Memory.Write(name, data, durability)
}

func (d *disk) Remove(name string) error {
	if d.failure != nil {
		return d.failure
	}
	return d.Memory.Remove(name)
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func open(t *testing.T, files store.Files) *Set {
	t.Helper()
	s, err := Open(files, nil, zap.NewNop())
	must(t, err)
	return s
}

func put(t *testing.T, s *Set, id, policy string) error {
	t.Helper()
	_, err := s.Put(mustParse(t, id, document(policy)))
	return err
}

func teamHas(t *testing.T, s *Set, want string) {
	t.Helper()
	if got, found := s.Policy("team"); !found || got.String() != want {
		t.Fatalf("found %t, with %v; want %s", found, got, want)
	}
}

// The fixture is what the first release wrote. Later ones must still read it.
func TestStoredFormat(t *testing.T) {
	fixture, err := os.ReadFile("testdata/v1/configs/team.json")
	must(t, err)
	old := &disk{}
	must(t, old.Write("configs/team.json", fixture, store.PowerLoss))
	s := open(t, old)
	teamHas(t, s, `{"dns":["198.51.100.53"],"egress_ip":["203.0.113.0/24"]}`)

	c, _ := s.Get("team")
	fresh := &disk{}
	_, err = open(t, fresh).Put(c)
	must(t, err)
	if got, err := fresh.Read("configs/team.json"); err != nil || !bytes.Equal(got, fixture) {
		t.Errorf("wrote %s, %v; want %s", got, err, fixture)
	}
}

func TestAnUnreadableFileIsLeftAndCountsAsUnknown(t *testing.T) {
	files := &disk{}
	must(t, put(t, open(t, files), "good", first))
	for id, text := range map[string]string{
		"cut":     `{"v":1,"docu`,
		"later":   `{"v":2,"document":` + document(first) + `}`,
		"invalid": `{"v":1,"document":` + document(`{"dns":1}`) + `}`,
		"moved":   `{"v":1,"document":{"id":"good","config":{"network_policy":{}}}}`,
	} {
		must(t, files.Write(fileOf(id), []byte(text), store.PowerLoss))
		if got := open(t, files).List(); len(got) != 1 || got[0].ID != "good" {
			t.Errorf("with %s: listed %v", id, got)
		}
		if got, err := files.Read(fileOf(id)); err != nil || string(got) != text {
			t.Errorf("%s became %s, %v", id, got, err)
		}
	}
}

func TestAFailedChangeKeepsTheConfig(t *testing.T) {
	files := &disk{}
	s := open(t, files)
	must(t, put(t, s, "team", first))
	files.failure = syscall.ENOSPC
	for _, err := range []error{put(t, s, "team", second), put(t, s, "new", second), s.Delete("team")} {
		if !errors.Is(err, syscall.ENOSPC) {
			t.Errorf("got %v, want the disk's error", err)
		}
	}
	teamHas(t, s, first)
	if got := s.List(); len(got) != 1 {
		t.Errorf("listed %v", got)
	}
}

func TestTheFleetHidesAStoredConfig(t *testing.T) {
	s := open(t, &disk{})
	must(t, put(t, s, "team", first))
	fleet, err := ParseFleet(map[string][]byte{"team": []byte(document(second))})
	must(t, err)
	s.SetFleet(fleet)
	teamHas(t, s, second)
	if got := s.List(); len(got) != 1 || !got[0].ReadOnly {
		t.Errorf("listed %v", got)
	}
	for _, err := range []error{put(t, s, "team", "{}"), s.Delete("team")} {
		if !errors.Is(err, ErrReadOnly) {
			t.Errorf("got %v, want ErrReadOnly", err)
		}
	}
	s.SetFleet(Fleet{})
	teamHas(t, s, first)
}

func TestLimits(t *testing.T) {
	small, large := mustParse(t, "x", document(first)), mustParse(t, "x", document(first))
	large.Description = strings.Repeat("x", 200<<10)
	for fits, c := range map[int]Config{MaxConfigs: small, MaxTotalSize / large.size(): large} {
		s := open(t, &disk{})
		putAs := func(n int) error {
			c.ID = fmt.Sprint(n)
			_, err := s.Put(c)
			return err
		}
		for n := range fits {
			must(t, putAs(n))
		}
		if err := putAs(fits); !errors.Is(err, ErrFull) {
			t.Fatalf("config %d: got %v, want ErrFull", fits+1, err)
		}
		must(t, putAs(0))
		must(t, s.Delete("0"))
		must(t, putAs(fits))
	}
}
