package overlay

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"go.uber.org/zap"

	"fastlet-egress/internal/budget"
)

// hosts is a feed of single addresses in first.0.0.0/8, no two of which touch.
func hosts(first, count int) string {
	var text strings.Builder
	for i := range count {
		fmt.Fprintf(&text, "%d.%d.%d.%d\n", first, byte(i>>15), byte(i>>7), byte(i<<1))
	}
	return text.String()
}

// accountWith returns an account of which others have taken all but room.
func accountWith(t *testing.T, room budget.Bytes) (account *budget.Account, others budget.Cost) {
	account = budget.New(budget.GiB, nil).Account(budget.Rules)
	others = budget.Cost{Heap: account.Left() - room}
	must(t, account.Take(others))
	return account, others
}

func (r *rig) denies(address string) bool {
	_, denied := r.applied[len(r.applied)-1].Overlay.Deny.MatchAddr(netip.MustParseAddr(address))
	return denied
}

func TestAnUnchangedKeyIsShared(t *testing.T) {
	r := start(t, "", KeyDeny, "a.test", feed, "b.test\nc.test\n?")
	r.edit(KeyDeny, "d.test", feed, "b.test\nc.test\n?")
	r.edit(KeyDeny, "e.test", feed, zipped(t, "b.test\nc.test\n?", 1))
	first := r.applied[0].keys[1].list
	for _, revision := range r.applied[1:] {
		same(t, "the feed's list", first.Same(revision.keys[1].list), true)
	}
	same(t, "rules", r.denied(), "b.test c.test e.test")
	same(t, "the feed's warning at each load", r.logged("deny.always.feed:3"), 3)

	fresh, _ := mustParse(t, KeyDeny, "e.test", feed, "b.test\nc.test\n?")
	same(t, "digest", r.applied[2].Overlay.Digest, fresh.Overlay.Digest)
}

func TestUnchangedKeysCountAgainstTheLimits(t *testing.T) {
	earlier, _ := mustParse(t, feed, hosts(11, 10))
	files := filesOf(KeyDeny, "a.test", feed, hosts(11, 10))
	p := newParser(earlier, &charge{})
	p.entriesLeft = 10
	_, report := p.parse(files, files.sums())
	mentions(t, report.Err(), feed, errEntries.Error())
}

func TestARevisionThatDoesNotFitIsRefusedUntilItDoes(t *testing.T) {
	old, large := hosts(11, 20_000), hosts(12, 40_000)
	account, others := accountWith(t, 8*budget.MiB)
	r, err := openWith(t, Config{Memory: account}, feed, old)
	must(t, err)
	r.settle()
	held := account.Held()

	for range 2 {
		same(t, "settled", r.edit(feed, large), false)
	}
	same(t, "the old rules stay", []bool{r.denies("11.0.0.2"), r.denies("12.0.0.2"), r.failing()}, []bool{true, false, true})
	same(t, "log lines", r.logged("not loaded"), 1)
	same(t, "held", account.Held(), held)
	revision, _ := mustParse(t, feed, large)
	need := revision.Need().Load
	mentions(t, r.logs.FilterMessageSnippet("not loaded").All()[0].ContextMap(), "it needs "+need.String(), "is left for rules")

	account.Release(others)
	same(t, "settled", r.edit(feed, large), true)
	same(t, "the new rules", []bool{r.denies("11.0.0.2"), r.denies("12.0.0.2"), r.failing()}, []bool{false, true, false})
	r.edit(KeyDeny, "")
	same(t, "all is given back", account.Held() < editReserve+16*budget.KiB, true)
}

func TestASmallEditFitsInAFullBudget(t *testing.T) {
	dir, large := t.TempDir(), hosts(11, 20_000)
	must(t, publish(dir, filesOf(feed, large)))
	account, _ := accountWith(t, 16*budget.MiB)
	r, err := openWith(t, Config{Source: NewFolder(dir, 0, zap.NewNop()), Memory: account})
	must(t, err)
	r.settle()
	must(t, account.Take(budget.Cost{Heap: account.Left()}))

	must(t, publish(dir, filesOf(feed, large, KeyDeny, "12.0.0.1")))
	same(t, "settled", r.reload(t.Context(), r.apply), true)
	same(t, "the edit is in force", r.denies("12.0.0.1"), true)

	must(t, publish(dir, filesOf(feed, large, KeyDeny, strings.Repeat("#", 4<<20))))
	same(t, "settled with files that cannot even be read", r.reload(t.Context(), r.apply), false)
	mentions(t, r.logs.FilterMessageSnippet("not loaded").All()[0].ContextMap(), "not enough memory", resultRefused)
}

func TestAStartGivesWayToTheStoredRevision(t *testing.T) {
	dir := t.TempDir()
	start(t, dir, feed, hosts(11, 2000))
	for _, inKernel := range []bool{false, true} {
		account, _ := accountWith(t, 4*budget.MiB)
		r, err := openWith(t, Config{StateDir: dir, Memory: account, InKernel: inKernel}, feed, hosts(12, 40_000))
		must(t, err)
		same(t, "the stored rules", []bool{r.denies("11.0.0.2"), r.failing()}, []bool{true, true})
	}

	account, _ := accountWith(t, 4*budget.MiB)
	_, err := openWith(t, Config{Memory: account}, feed, hosts(12, 40_000))
	same(t, "with none stored", errors.As(err, new(*budget.ExceededError)), true)
}

func TestAStartCountsTheLastProcessesSets(t *testing.T) {
	for inKernel, fits := range map[bool]bool{false: true, true: false} {
		dir := t.TempDir()
		start(t, dir, feed, hosts(11, 20_000))
		account, _ := accountWith(t, 5*budget.MiB)
		r, err := openWith(t, Config{StateDir: dir, Memory: account, InKernel: inKernel}, feed, hosts(12, 20_000))
		must(t, err)
		same(t, fmt.Sprint("the new feed, with the old in the kernel: ", inKernel), r.denies("12.0.0.2"), fits)
	}
}

func TestAStartLeavesALargeEditToTheFirstReload(t *testing.T) {
	dir, large := t.TempDir(), hosts(12, 200_000)
	start(t, dir, KeyDeny, "11.0.0.2")
	r, err := openWith(t, Config{StateDir: dir, InKernel: true}, feed, large)
	must(t, err)
	same(t, "at the start", []bool{r.denies("11.0.0.2"), r.denies("12.0.0.2"), r.failing()}, []bool{true, false, false})
	r.edit(feed, large)
	same(t, "after the reload", r.denies("12.0.0.2"), true)
}

func TestTheHeapEstimateCoversWhatIsKept(t *testing.T) {
	var text strings.Builder
	for i := range 20_000 {
		fmt.Fprintf(&text, "||host%d.example.test^\n2001:db8:%x::/48\n", i, 2*i)
	}
	files := filesOf(feed, text.String()+hosts(11, 20_000))
	before := liveHeap()
	revision, report := Parse(files)
	kept := liveHeap() - before
	must(t, report.Err())
	if estimate := float64(revision.cost().Heap); kept > 1.1*estimate {
		t.Errorf("the revision keeps %.0f bytes, and is charged %.0f", kept, estimate)
	}
	runtime.KeepAlive(files)
}

func TestAnEmptiedVolumeKeepsTheRules(t *testing.T) {
	dir, stateDir := t.TempDir(), t.TempDir()
	restart := func(inKernel bool) (*rig, error) {
		return openWith(t, Config{Source: NewFolder(dir, 0, zap.NewNop()), StateDir: stateDir, InKernel: inKernel})
	}
	edit := func(r *rig, pairs ...string) {
		must(t, publish(dir, filesOf(pairs...)))
		r.reload(t.Context(), r.apply)
	}
	must(t, publish(dir, nil))
	r, err := restart(false)
	must(t, err)
	edit(r)
	same(t, "failing in a pod that never had a ConfigMap", r.failing(), false)

	edit(r, KeyDeny, "a.test")
	edit(r)
	same(t, "after the deletion", []any{r.denied(), r.failing()}, []any{"a.test", true})
	for _, inKernel := range []bool{false, true} {
		r, err = restart(inKernel)
		must(t, err)
		same(t, "after a restart", []any{r.denied(), r.failing()}, []any{"a.test", true})
	}
	edit(r, KeyDeny, "")
	same(t, "with one empty key", []any{r.denied(), r.failing()}, []any{"", false})

	write(t, filepath.Join(stateDir, scratchFile), "obstacle", "") // as on a full disk
	edit(r, KeyDeny, "b.test")
	must(t, os.RemoveAll(filepath.Join(stateDir, scratchFile)))
	edit(r)
	_, err = restart(true)
	mentions(t, err, "has no keys", "could not be stored")
}
