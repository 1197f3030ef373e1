package leases

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"fastlet-egress/internal/budget"
	"fastlet-egress/internal/policy"
)

var fixtureTime = time.Date(2026, 3, 4, 5, 6, 0, 0, time.UTC)

func fixture(t testing.TB, name string) []byte {
	t.Helper()
	data, err := os.ReadFile("testdata/" + name)
	if err != nil {
		t.Fatal(err)
	}
	return data
}

func TestEveryVersionOfTheFileOpens(t *testing.T) {
	for _, name := range []string{"v1.json", "v2.json"} {
		r := newRig(t, `{"allow_out":["www.a.example"],"deny_out":["bad.example"]}`)
		r.now = fixtureTime
		_, header, err := NewQuota(nil).Decode("a", grace, bytes.NewReader(fixture(t, name)), r.now)
		if want := (Header{"rt-1", "sha256:c0de", "9f2c01ab"}); err != nil || header != want {
			t.Fatalf("%s: %+v, %v", name, header, err)
		}
		r.restart(fixture(t, name))
		r.restart(r.encode())
		retired := netip.MustParseAddr("203.0.113.10")
		r.holds(retired, "")
		r.holds(netip.MustParseAddr("2001:db8::1"), "blocked")
		if !r.book.Remembered(r.rules, retired, r.now).Open || !r.mayAsk("edge.cdn.example") {
			t.Errorf("%s: the retired name or the alias is lost", name)
		}
		if name == "v2.json" {
			r.pass(3 * time.Minute)
			r.holds(netip.MustParseAddr("203.0.113.11"), "open")
			if due := r.book.DueForRefresh(r.rules, r.now); len(due) != 1 {
				t.Errorf("due for a refresh: %v", due)
			}
		}
	}
}

func TestRestart(t *testing.T) {
	r := newRig(t, allowA)
	r.lookUp("a.test cdn.test", time.Minute, web)
	file := r.encode()
	r.lookUp("a.test", time.Minute, web2)
	held := r.book.Held()

	r.restart(file)
	r.adopt(held)
	r.holds(web2, "open")
	if list := r.book.List(r.rules, r.now); len(list) != 2 || !slices.Equal(list[0].Names, []policy.Name{"a.test"}) || list[1].Names != nil {
		t.Errorf("listed as %+v", list)
	}
	r.change(allowA, Keep)
	r.holds(web, "open")
	r.holds(web2, "")
	if !r.mayAsk("cdn.test") {
		t.Error("the alias is lost")
	}
}

func TestAClockSetBackDoesNotProlongLeases(t *testing.T) {
	r := newRig(t, allowA)
	r.lookUp("a.test", time.Minute, web)
	r.use(web, LiveTCP, time.Hour)
	r.pass(-24 * time.Hour)
	r.restart(r.encode())
	r.holds(web, "open")
	r.pass(policy.MaxTTL + grace)
	r.holds(web, "")
}

func TestALongChainIsStoredOnce(t *testing.T) {
	r := newRig(t, "deny; allow *.test")
	r.lookUp(longChain(0), time.Minute, numbered(0, 2000)...)
	file, cost := r.encode(), r.book.cost
	if len(file) > 200<<10 {
		t.Errorf("the file has %d bytes", len(file))
	}
	r.restart(file)
	if r.book.cost != cost {
		t.Errorf("the book cost %+v, and %+v after a restart", cost, r.book.cost)
	}
}

func TestVersion1SharesTheChainsThatItRepeats(t *testing.T) {
	r := newRig(t, "deny; allow *.test")
	names := strings.Fields(longChain(0))
	var records []any
	for _, addr := range numbered(0, 200) {
		records = append(records, map[string]any{"address": addr, "name": names[0], "via": names[1:], "expires": r.now})
	}
	claims, err := json.Marshal(records)
	if err != nil {
		t.Fatal(err)
	}
	r.restart(fmt.Appendf(nil, `{"v":1,"claims":%s}`, claims))
	if len(r.kernel) != 200 || len(r.book.chainUsers) != 1 {
		t.Errorf("%d elements and %d chains", len(r.kernel), len(r.book.chainUsers))
	}
}

func TestABookThatDoesNotFitIsCut(t *testing.T) {
	const rules = `{"allow_out":["*.test"],"deny_out":["bad.test"]}`
	large := newRig(t, rules)
	large.block("bad.test", policy.MaxTTL, web2)
	large.lookUp("old.test", policy.MaxTTL, numbered(0, 8000)...)
	large.pass(time.Second)
	large.lookUp("new.test", policy.MaxTTL, web)

	p := newPod(t, 32*budget.MiB)
	most := p.account.Left()
	for _, uid := range []string{"a", "b", "c"} {
		r := p.subject(uid, rules)
		r.now = large.now
		r.restart(large.encode())
		r.adopt(large.book.Held())
		r.holds(web, "open")
		r.holds(web2, "blocked")
		r.checkCharge()
	}
	if held := p.account.Held(); held > most {
		t.Errorf("%s are held of %s", held, most)
	}
}

func TestADamagedFileGivesAnEmptyBook(t *testing.T) {
	whole := string(fixture(t, "v2.json"))
	for text, want := range map[string]string{
		"":                     "EOF",
		whole[:len(whole)-20]:  "EOF",
		`{"v":3,"claims":[]}`:  "format 3 is not known",
		`{}`:                   "format 0 is not known",
		`{"v":2,"claims":[{}]`: "has no name",
		`{"v":2,"claims":[{"name":"` + strings.Repeat("x", 2*maxRecordSize) + `"}]}`: "EOF",
	} {
		quota := NewQuota(nil)
		book, _, err := quota.Decode("a", grace, strings.NewReader(text), fixtureTime)
		if err == nil || !strings.Contains(err.Error(), want) || !book.Empty() || quota.memory.Charged("a") != 0 {
			t.Errorf("%.40q: %v, with %s charged; want %s", text, err, quota.memory.Charged("a"), want)
		}
	}
}

// A damaged book must not open what the policy does not allow, nor hand the kernel an address that it refuses.
func FuzzDecode(f *testing.F) {
	f.Add(fixture(f, "v1.json"))
	f.Add(fixture(f, "v2.json"))
	for _, addr := range []string{"192.0.2.1", "::ffff:192.0.2.1", "2001:db8::1%x"} {
		f.Add([]byte(`{"v":1,"claims":[{"address":"` + addr + `","name":"www.a.example","expires":"2030-01-01T00:00:00Z"}]}`))
	}
	rules := rulesOf("deny; allow www.a.example")
	rules.Overlay = &policy.Overlay{}
	f.Fuzz(func(t *testing.T, file []byte) {
		book, _, _ := NewQuota(nil).Decode("a", grace, bytes.NewReader(file), fixtureTime)
		book, edit := book.Rework(rules, Keep, fixtureTime)
		for _, lease := range edit.Grant {
			named := slices.Equal(book.LeasedNames(rules, lease.Addr, fixtureTime), []policy.Name{"www.a.example"})
			plain := lease.Addr == lease.Addr.Unmap().WithZone("")
			if !named || !plain || rules.Pod.Internal(lease.Addr) || lease.Until.After(fixtureTime.Add(policy.MaxTTL+grace)) {
				t.Fatalf("granted %+v", lease)
			}
		}
		_ = book.Encode(io.Discard, Header{}) // it may refuse a year past 9999, but must not panic
	})
}
