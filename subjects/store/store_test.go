package store

import (
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"fastlet-egress/internal/policy"
	"fastlet-egress/subjects/leases"
	"fastlet-egress/subjects/state"
)

func TestLifeOfASubject(t *testing.T) {
	for _, files := range []Files{&Memory{}, must(OpenDisk(filepath.Join(t.TempDir(), "new", "folder")))} {
		s := New(files)
		for _, uid := range []string{"a", "tmp", "leases", "b.json"} {
			check(errors.Join(s.Save(uid, theirs), s.Save(uid, ours), s.SaveBook(uid, leases.NewBook(0), leases.Header{}), s.SetQuarantined(uid, true)))
		}
		check(errors.Join(s.Delete("a"), s.Delete("a"), s.SetQuarantined("tmp", false), s.SetQuarantined("unknown", false)))

		if _, err := s.Load("a"); !errors.Is(err, fs.ErrNotExist) || hasBook(s, "a") {
			t.Errorf("%T: a deleted subject: %v", files, err)
		}
		if !same(must(s.Load("tmp")), ours) {
			t.Errorf("%T: a record was not replaced", files)
		}
		if records, marks := uids(s.Records()), uids(s.Quarantined()); records != "b.json leases tmp" || marks != "a b.json leases" {
			t.Errorf("%T: records of %q, marks of %q", files, records, marks)
		}
	}
}

func TestDamageStaysWithItsFile(t *testing.T) {
	dir := t.TempDir()
	disk := must(OpenDisk(dir))
	s := New(disk)
	check(s.Save("good", ours))
	for _, name := range []string{"torn.json", "leases/torn.json", "quarantine/torn.json", "tmp/.new-1", "huge.json"} {
		check(disk.Write(name, []byte(`{"v`), ProcessCrash))
	}
	check(errors.Join(
		disk.Write("leases/newer.json", []byte(`{"v":3}`), PowerLoss), os.Truncate(dir+"/huge.json", maxFileSize+1),
		os.Symlink("good.json", dir+"/link.json"), syscall.Mkfifo(dir+"/fifo.json", 0o600), os.Mkdir(dir+"/folder.json", 0o700),
	))

	s = New(must(OpenDisk(dir)))
	for _, uid := range []string{"torn", "huge", "link", "fifo", "folder"} {
		if _, err := s.Load(uid); !errors.Is(err, ErrUnreadable) {
			t.Errorf("%s: %v", uid, err)
		}
	}
	for _, uid := range []string{"torn", "newer"} {
		if hasBook(s, uid) {
			t.Errorf("the book of %s was read", uid)
		}
	}
	if !same(must(s.Load("good")), ours) || uids(s.Quarantined()) != "torn" || len(must(disk.List("tmp"))) > 0 {
		t.Error("want the good record read, the damaged mark counted and the leftover deleted")
	}
	if check(s.KeepUnreadable("torn")); string(must(disk.Read("unreadable/torn.json"))) != `{"v` {
		t.Error("the copy differs")
	}
}

func TestAFailedWriteLeavesNothingBehind(t *testing.T) {
	dir := t.TempDir()
	disk := must(OpenDisk(dir))
	check(os.MkdirAll(dir+"/a.json/in-the-way", 0o700))
	if err := New(disk).Save("a", ours); err == nil || len(must(disk.List("tmp"))) > 0 {
		t.Errorf("%v, with %v left", err, must(disk.List("tmp")))
	}
}

type stuckFiles struct {
	Memory
	stuck bool
}

func (f *stuckFiles) Remove(name string) error {
	if f.stuck {
		return syscall.EIO
	}
	return f.Memory.Remove(name)
}

func TestARecordThatCannotBeDeletedCountsAsGone(t *testing.T) {
	files := &stuckFiles{stuck: true}
	s := New(files)
	for _, uid := range []string{"a", "b"} {
		if check(s.Save(uid, ours)); !errors.Is(s.Delete(uid), syscall.EIO) {
			t.Fatal("the failure is not reported")
		}
	}
	check(s.Save("b", theirs))
	if _, err := s.Load("a"); !errors.Is(err, fs.ErrNotExist) || !same(must(s.Load("b")), theirs) {
		t.Fatal(err)
	}
	files.stuck = false
	if check(s.Delete("a")); uids(s.Records()) != "b" {
		t.Fatal("the second try did not finish the job")
	}
}

func TestSnapshotPaths(t *testing.T) {
	dir := t.TempDir()
	state := dir + "/state"
	check(errors.Join(
		os.Mkdir(state, 0o700), os.WriteFile(dir+"/file", nil, 0o600), syscall.Mkfifo(dir+"/fifo", 0o600),
		os.Symlink("file", dir+"/link"), os.Symlink("state", dir+"/to-state"),
	))
	for _, name := range []string{"file", "missing", "missing/deeper", "state2/a", "a..b"} {
		if _, err := NewSnapshot(dir+"/"+name, state); err != nil {
			t.Errorf("%s: %v", name, err)
		}
	}
	refused := []string{"", "relative"}
	for _, name := range []string{"", "x/../file", "nul\x00", "state", "state/a.json", "to-state/new/a.json", "link", "link/", "fifo", "fifo/", "fifo/."} {
		refused = append(refused, dir+"/"+name)
	}
	for _, path := range refused {
		if _, err := NewSnapshot(path, state); !errors.Is(err, ErrBadPath) {
			t.Errorf("%q: %v", path, err)
		}
	}
}

func TestSnapshots(t *testing.T) {
	path := t.TempDir() + "/new/policy.json"
	snapshot := must(NewSnapshot(path, ""))

	largest := state.Record{Portable: state.Portable{Fence: fence, Revision: 3, Policy: policy.MustParse(`{"egress":[` + strings.Repeat(`{"target":"a"},`, policy.MaxSize/15-100) + `{"ports":[1]}]}`)}}
	if check(snapshot.Write(largest.Portable)); !same(state.Record{Portable: must(snapshot.Read())}, largest) {
		t.Error("the record came back changed")
	}
	check(os.Truncate(path, maxSnapshotSize+1))
	if _, err := snapshot.Read(); !errors.Is(err, ErrUnreadable) {
		t.Errorf("too large: %v", err)
	}
	check(errors.Join(snapshot.Clear(), snapshot.Clear()))
	if _, err := snapshot.Read(); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("cleared: %v", err)
	}
}

func TestNetworkCheck(t *testing.T) {
	for _, c := range []struct {
		spoil func(*state.Network)
		want  string
	}{
		{func(*state.Network) {}, "<nil>"},
		{func(n *state.Network) { n.Gateway, n.Net = netip.Addr{}, netip.Prefix{} }, "<nil>"},
		{func(n *state.Network) { n.Addr = netip.Addr{} }, "ip: required"},
		{func(n *state.Network) { n.Addr = netip.IPv4Unspecified() }, "ip: 0.0.0.0 is not"},
		{func(n *state.Network) { n.Addr = netip.MustParseAddr("::ffff:172.30.0.4") }, "ip: "},
		{func(n *state.Network) { n.Gateway = n.Addr }, "gateway: "},
		{func(n *state.Network) { n.Net = netip.MustParsePrefix("0.0.0.0/0") }, "privateCidr: "},
		{func(n *state.Network) { n.HostVeth = "" }, "hostVeth: required"},
		{func(n *state.Network) { n.HostVeth = "fh*" }, "hostVeth: "},
		{func(n *state.Network) { n.HostVeth = "sixteen-letters!" }, "hostVeth: "},
	} {
		n := slot
		if c.spoil(&n); !strings.HasPrefix(fmt.Sprint(n.Check()), c.want) {
			t.Errorf("%+v: %v, want %s", n, n.Check(), c.want)
		}
	}
}

func hasBook(s *Store, uid string) bool {
	file, err := s.OpenBook(uid)
	if err != nil {
		return false
	}
	defer file.Close()
	_, _, err = leases.NewQuota(nil).Decode(uid, 0, file, time.Now())
	return err == nil
}
