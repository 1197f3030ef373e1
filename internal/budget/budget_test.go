package budget

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"testing"

	"pgregory.net/rapid"
)

func TestAccountsNeverHoldMoreThanIsUsable(t *testing.T) {
	uses := slices.Sorted(maps.Keys(shares))
	rapid.Check(t, func(t *rapid.T) {
		limit := Bytes(rapid.IntRange(32, 1024).Draw(t, "MiB")) * MiB
		var heapLimit, kernel Bytes
		b := New(limit, func(heap Bytes) { heapLimit = heap })
		taken := map[Use][]Cost{}
		for range 60 {
			use := rapid.SampledFrom(uses).Draw(t, "use")
			account, size := b.Account(use), rapid.Int64Range(0, int64(limit/6))
			if last := len(taken[use]) - 1; last >= 0 && rapid.Bool().Draw(t, "release") {
				account.Release(taken[use][last])
				kernel -= taken[use][last].Kernel
				taken[use] = taken[use][:last]
				continue
			}
			cost, left := Cost{Bytes(size.Draw(t, "heap")), Bytes(size.Draw(t, "kernel"))}, account.Left()
			if err := account.Take(cost); (err == nil) != (cost.Total() <= left) {
				t.Fatalf("taking %s with %s left: %v", cost.Total(), left, err)
			} else if err == nil {
				taken[use], kernel = append(taken[use], cost), kernel+cost.Kernel
			}
			var held Bytes
			for _, other := range b.accounts {
				if held += other.Held(); other.Held()+other.Left() < other.kept {
					t.Fatalf("%s has lost what is kept for it", other.use)
				}
			}
			if held > Usable(limit) || heapLimit+kernel > limit {
				t.Fatalf("%s are held, and the heap may have %s beside the kernel's %s", held, heapLimit, kernel)
			}
		}
	})
}

func TestRefusalSaysWhatIsNeededAndLeft(t *testing.T) {
	rules := New(256*MiB, nil).Account(Rules)
	err := rules.Take(Cost{Heap: 100 * MiB, Kernel: 100 * MiB})
	const want = "not enough memory: it needs 200.0 MiB, and 139.4 MiB is left for rules within the limit of 256.0 MiB"
	if err == nil || err.Error() != want || rules.Held() != 0 {
		t.Errorf("got %v with %s held", err, rules.Held())
	}
	rules.Force(Cost{Heap: 300 * MiB})
	if err := rules.Resize(Cost{Heap: 300 * MiB}, Cost{Heap: 299 * MiB}); err != nil {
		t.Errorf("shrinking: %v", err)
	}
}

func takeAll(q *Quota, uid string) (count int, refusal error) {
	for ; count < 1<<20; count++ {
		if refusal = q.Take(uid, 1); refusal != nil {
			break
		}
	}
	return count, refusal
}

func TestQuotaLendsGuaranteesAndKeepsAReserve(t *testing.T) {
	q := NewQuota(Limits{Total: 256, Minimum: 2, Guaranteed: 32, Max: 100})
	for n, want := range []int{100, 32, 32, 32, 28, 2, 2} {
		wantErr := ErrPodBusy
		if n == 0 {
			wantErr = ErrSubjectLimit
		}
		if got, err := takeAll(q, fmt.Sprint(n)); got != want || !errors.Is(err, wantErr) {
			t.Errorf("subject %d got %d and then %v, want %d", n, got, err, want)
		}
	}
	q.Release("0", 100)
	if got, _ := takeAll(q, "6"); got != 30 || q.InUse() != 158 {
		t.Errorf("after a release the latecomer got %d more, and %d are in use", got, q.InUse())
	}
}

func TestQuotaShrinksToItsAccount(t *testing.T) {
	account := New(256*MiB, nil).Account(Relays)
	room := int(account.Left() / MiB)
	q := NewQuota(Limits{Guaranteed: 4, Account: account, UnitCost: Cost{Kernel: MiB}})
	if got, _ := takeAll(q, "a"); got != room/2 || account.Held() != Bytes(got)*MiB {
		t.Errorf("one subject borrowed %d of %d, and was charged %s", got, room, account.Held())
	}
	if q.Release("a", room/2); account.Held() != 0 {
		t.Errorf("%s are still charged", account.Held())
	}
}

func TestParseBytes(t *testing.T) {
	for text, want := range map[string]Bytes{"256Mi": 256 * MiB, "256 MiB": 256 * MiB, "1.5Gi": 1536 * MiB, "1G": 1e9, "0": 0, "4096": 4 * KiB} {
		if got, err := ParseBytes(text); got != want || err != nil {
			t.Errorf("%q: got %d, %v", text, got, err)
		}
	}
	for _, text := range []string{"", "-1", "256m", "Mi", "1e3", "1kiB", "999999999999Gi"} {
		if got, err := ParseBytes(text); err == nil {
			t.Errorf("%q: got %d", text, got)
		}
	}
}

func TestMemoryQuotaKeepsOneChargeForEachSubject(t *testing.T) {
	var heapLimit Bytes
	b := New(256*MiB, func(heap Bytes) { heapLimit = heap })
	account, before := b.Account(Policies), heapLimit
	q := NewMemoryQuota(account, KiB, MiB, 20*MiB)
	for _, cost := range []Cost{{Heap: MiB}, {Heap: 2 * MiB, Kernel: 16 * MiB}, {Heap: KiB}} {
		if err := q.Raise("a", cost); err != nil {
			t.Fatal(err)
		}
	}
	var exceeded *ExceededError
	if err := q.Raise("a", Cost{Heap: 21 * MiB}); !errors.As(err, &exceeded) || exceeded.Need != 3*MiB || exceeded.Left != 2*MiB {
		t.Errorf("past the subject's limit: %v", err)
	}
	if q.Charged("a") != 18*MiB || account.Held() != 18*MiB || heapLimit != before-16*MiB {
		t.Errorf("%s are charged, %s held, and the heap's limit fell by %s", q.Charged("a"), account.Held(), before-heapLimit)
	}
	if q.Set("a", Cost{}); account.Held() != 0 || heapLimit != before {
		t.Errorf("%s are still held, and the heap's limit is %s", account.Held(), heapLimit)
	}
}

func TestNeitherOtherQuotasNorOtherUsesTakeTheReserve(t *testing.T) {
	b := New(256*MiB, nil)
	newQuota := func() *Quota {
		return NewQuota(Limits{Minimum: 2, Guaranteed: 1 << 20, Account: b.Account(Relays), UnitCost: Cost{Heap: 256 * KiB}})
	}
	for range 4 {
		_, _ = takeAll(newQuota(), "noisy")
	}
	for _, use := range []Use{Rules, Policies} {
		b.Account(use).Force(Cost{Heap: b.Account(use).Left()})
	}
	if got, err := takeAll(newQuota(), "late"); got < 2 {
		t.Errorf("a subject that came late got %d, and then %v", got, err)
	}
}

// Every use is filled, in any order. Then each reserve must be whole, whichever is used up first.
func TestNoUseTakesAnotherUsesReserve(t *testing.T) {
	uses := slices.Sorted(maps.Keys(shares))
	rapid.Check(t, func(t *rapid.T) {
		b := New(Bytes(rapid.IntRange(64, 1024).Draw(t, "MiB"))*MiB, nil)
		for _, use := range rapid.Permutation(uses).Draw(t, "filled") {
			greedy := NewQuota(Limits{Guaranteed: 1 << 30, Account: b.Account(use), UnitCost: Cost{Heap: 1}})
			if err := greedy.Take("noisy", greedy.Room("noisy")); err != nil {
				t.Fatal(err)
			}
			if b.Account(use).reserve == 0 {
				b.Account(use).Force(Cost{Heap: b.Account(use).Left()})
			}
		}
		var held Bytes
		for _, use := range rapid.Permutation(uses).Draw(t, "drained") {
			account := b.Account(use)
			if account.TakeBesideReserve(Cost{Heap: account.Left()}) == nil && account.reserve > 0 {
				t.Fatalf("TakeBesideReserve took the reserve of %s", use)
			}
			late := NewQuota(Limits{Minimum: 1 << 30, Account: account, UnitCost: Cost{Heap: 1}})
			if err := late.Take("late", int(account.reserve)); err != nil {
				t.Fatalf("%s has %s left of its reserve of %s", use, account.Left(), account.reserve)
			}
			held += account.Held()
		}
		if held > b.usable {
			t.Fatalf("%s are held of %s", held, b.usable)
		}
	})
}
