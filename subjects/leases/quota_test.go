package leases

import (
	"errors"
	"fmt"
	"net/netip"
	"runtime"
	"strconv"
	"strings"
	"testing"
	"time"

	"fastlet-egress/internal/budget"
	"fastlet-egress/internal/policy"
)

func numbered(from, count int) (addrs []netip.Addr) {
	for i := from; i < from+count; i++ {
		addrs = append(addrs, netip.AddrFrom4([4]byte{198, 18, byte(i >> 8), byte(i)}))
	}
	return addrs
}

func allPorts() string {
	ports := make([]string, 256)
	for i := range ports {
		ports[i] = strconv.Itoa(2*i + 1)
	}
	return strings.Join(ports, ",")
}

func TestTheStalestIdleAddressGoesFirst(t *testing.T) {
	r := newRig(t, `{"allow_out":["a.test"],"deny_out":["bad.test"]}`)
	blocked, busy, askedAgain, stale := internal, web, web2, netip.MustParseAddr("192.0.2.3")
	r.block("bad.test", policy.MaxTTL, blocked)
	r.lookUp("a.test", policy.MaxTTL, busy, askedAgain, stale)
	r.use(busy, Open, 30*time.Second)

	r.lookUp("a.test", policy.MaxTTL, numbered(0, MaxAddresses-4)...)
	r.holds(stale, "open")
	r.pass(time.Second)
	r.lookUp("a.test", time.Second, askedAgain) // adds nothing, but counts as use
	r.lookUp("a.test", policy.MaxTTL, numbered(MaxAddresses, overrun+1)...)

	r.holds(stale, "")
	r.holds(askedAgain, "open")
	r.holds(busy, "open")
	r.holds(blocked, "blocked")
	if addresses, _ := r.book.Size(); addresses != MaxAddresses || len(r.kernel) != 2*MaxAddresses-1 { // allow_out takes two elements an address, and a denial one
		t.Errorf("%d addresses in the book and %d in the kernel", addresses, len(r.kernel))
	}
}

func TestNamesCannotPushOutADenial(t *testing.T) {
	const denyOut = `{"deny_out":["bad.test"]}`
	r := newRig(t, denyOut)
	r.block("bad.test", 30*time.Second, web)
	for i := range 2 * maxNamesPerAddress {
		r.lookUp(fmt.Sprintf("n%d.test", i), policy.MaxTTL, web)
	}
	r.change(denyOut, Rejudge)
	r.holds(web, "blocked")
	if saved := r.mappings(); saved != maxNamesPerAddress {
		t.Errorf("%d names", saved)
	}
}

func TestNewPortsCannotMultiplyABookPastItsQuota(t *testing.T) {
	r := newRig(t, "allow")
	r.lookUp("a.test", time.Minute, numbered(0, 1000)...)
	r.pass(time.Second)
	r.lookUp("a.test", time.Minute, web)
	edit := r.change(allowA+" "+allPorts(), Keep)
	if r.book.cost.Total() > maxBytes || edit.EvictedLeases == 0 {
		t.Errorf("%d elements after %d evictions", len(r.kernel), edit.EvictedLeases)
	}
	r.holds(web, strings.ReplaceAll(allPorts(), ",", ", "))
	r.checkCharge()
}

func TestATooLargeAnswerFailsAlone(t *testing.T) {
	r := newRig(t, allowA+" "+allPorts())
	edit, outcomes := r.book.Admit(r.rules, []Answer{r.answer("a.test", time.Minute, numbered(0, 100)...), r.answer("a.test", time.Minute, web)}, r.now)
	if r.commit(edit); !errors.Is(outcomes[0].Err, errTooLarge) || outcomes[1].Err != nil || len(r.kernel) != 256 {
		t.Errorf("%+v, with %d elements", outcomes, len(r.kernel))
	}
}

func TestAliasesStayWithinTheirQuota(t *testing.T) {
	for _, depth := range []int{4, maxAliasDepth} {
		r := newRig(t, allowA)
		lookups := (MaxAliases + 2*overrun) / depth
		for i := range lookups {
			chain := "a.test"
			for hop := range depth {
				chain += fmt.Sprintf(" h%d.n%d.test", hop, i)
			}
			r.pass(time.Millisecond)
			r.lookUp(chain, time.Minute)
		}
		if _, aliases := r.book.Size(); aliases > MaxAliases+overrun {
			t.Errorf("depth %d: %d aliases", depth, aliases)
		}
		if r.mayAsk("h0.n0.test") || !r.mayAsk(policy.Name(fmt.Sprintf("h0.n%d.test", lookups-1))) {
			t.Errorf("depth %d: the stalest alias has to go first", depth)
		}
	}
}

// pod is several books on one budget.
type pod struct {
	t       *testing.T
	account *budget.Account
	quota   *Quota
	uids    []string
}

func newPod(t *testing.T, limit budget.Bytes) *pod {
	account := budget.New(limit, nil).Account(budget.Leases)
	return &pod{t: t, account: account, quota: NewQuota(account)}
}

func (p *pod) subject(uid, rules string) *rig {
	r := newRig(p.t, rules)
	r.book, p.uids = p.quota.NewBook(uid, grace), append(p.uids, uid)
	return r
}

func (r *rig) tryLookUp(chain string, addrs ...netip.Addr) error {
	r.t.Helper()
	r.pass(time.Millisecond)
	edit, outcomes := r.book.Admit(r.rules, []Answer{r.answer(chain, policy.MaxTTL, addrs...)}, r.now)
	r.commit(edit)
	return outcomes[0].Err
}

func TestNoisySubjectsEvictOnlyTheirOwnLeases(t *testing.T) {
	p := newPod(t, 64*budget.MiB)
	most := p.account.Left()
	early := p.subject("early", allowA)
	early.lookUp("a.test", policy.MaxTTL, web)

	for n := range 24 {
		noisy := p.subject(fmt.Sprint("noisy", n), allowA)
		for from := 0; from < 1200; from += 20 {
			if err := noisy.tryLookUp("a.test", numbered(from, 20)...); err != nil {
				t.Fatalf("subject %d, address %d: %v", n, from, err)
			}
		}
		noisy.holds(numbered(1199, 1)[0], "open")
		noisy.checkCharge()
		if n == 23 {
			noisy.holds(numbered(0, 1)[0], "")
		}
	}
	late := p.subject("late", allowA)
	late.lookUp("a.test cdn.test", time.Minute, numbered(0, 8)...)
	early.holds(web, "open")
	if held := p.account.Held(); held > most || held < most/2 {
		t.Errorf("%s are held of %s", held, most)
	}

	for _, uid := range p.uids {
		p.quota.Release(uid)
	}
	if held := p.account.Held(); held != 0 {
		t.Errorf("%s are still held", held)
	}
}

func TestAnAnswerThatCannotFitEvictsNothing(t *testing.T) {
	r := newPod(t, 64*budget.MiB).subject("a", `{"allow_out":["a.test"],"deny_out":["bad.test"]}`)
	r.block("bad.test", policy.MaxTTL, web2)
	r.lookUp("a.test", policy.MaxTTL, web)
	if err := r.tryLookUp("a.test", numbered(0, 8000)...); !errors.As(err, new(*budget.ExceededError)) {
		t.Errorf("got %v", err)
	}
	r.holds(web, "open")
	r.holds(numbered(0, 1)[0], "")
	r.checkCharge()

	for from := 0; from < 8000; from += 1000 {
		if err := r.tryLookUp("a.test", numbered(from, 1000)...); err != nil {
			t.Fatal(err)
		}
	}
	r.holds(web, "")
	r.holds(web2, "blocked")
}

func TestAnEditThatIsThrownAwayLeaksNothing(t *testing.T) {
	r := newPod(t, 256*budget.MiB).subject("a", allowA)
	r.book.Admit(r.rules, []Answer{r.answer("a.test", time.Minute, numbered(0, 1000)...)}, r.now)
	if charged := r.book.quota.memory.Charged("a"); charged < elementCost.Times(1000).Total() {
		t.Errorf("%s are charged before the kernel gets the elements", charged)
	}
	r.lookUp("a.test", time.Minute, web)
	r.checkCharge()
}

// longChain is ten names of the greatest length.
func longChain(n int) string {
	names := make([]string, 10)
	for i := range names {
		names[i] = fmt.Sprintf("%s.%d-%d.test", strings.Repeat(`\255`, 240), n, i)
	}
	return strings.Join(names, " ")
}

func liveHeap() budget.Bytes {
	runtime.GC()
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return budget.Bytes(stats.HeapAlloc)
}

func TestTheChargeCoversTheHeap(t *testing.T) {
	for name, fill := range map[string]func(*rig){
		"a name for each address": func(r *rig) {
			for i, addr := range numbered(0, 4000) {
				r.lookUp(fmt.Sprintf("host%d.test", i), time.Minute, addr)
			}
		},
		"many names for each address": func(r *rig) {
			for i := range 129 {
				r.lookUp(fmt.Sprintf("host%d.test", i), time.Minute, numbered(0, 50)...)
			}
		},
		"a long chain for many addresses": func(r *rig) { r.lookUp(longChain(0), time.Minute, numbered(0, 4000)...) },
		"many long chains": func(r *rig) {
			for i, addr := range numbered(0, 50) {
				r.lookUp(longChain(i), time.Minute, addr)
			}
		},
	} {
		r := newRig(t, "deny; allow *.test")
		before := liveHeap()
		fill(r)
		r.kernel = nil
		used, file := liveHeap()-before, budget.Bytes(len(r.encode()))
		t.Logf("%s: %s on the heap, a file of %s, %s charged", name, used, file, r.book.cost.Heap)
		if used+file > r.book.cost.Heap || r.book.cost.Total() > 8*budget.MiB {
			t.Errorf("%s: the charge is out of line", name)
		}
	}
}
