package leases

import (
	"errors"
	"fmt"
	"net/netip"
	"strconv"
	"strings"
	"testing"
	"time"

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
		ports[i] = strconv.Itoa(i + 1)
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
	if addresses, _ := r.book.Size(); addresses != MaxAddresses || len(r.kernel) != MaxAddresses {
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
	if saved := len(r.book.Save()); saved != maxNamesPerAddress {
		t.Errorf("%d names", saved)
	}
}

func TestNewPortsCannotMultiplyABookPastItsQuota(t *testing.T) {
	r := newRig(t, "allow")
	r.lookUp("a.test", time.Minute, numbered(0, 1000)...)
	r.pass(time.Second)
	r.lookUp("a.test", time.Minute, web)
	edit := r.change(allowA+" "+allPorts(), Keep)
	if len(r.kernel) > maxItems+5*overrun || edit.EvictedLeases == 0 {
		t.Errorf("%d elements after %d evictions", len(r.kernel), edit.EvictedLeases)
	}
	r.holds(web, "1-256")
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
		names := 0
		for _, alias := range r.book.Save() {
			names += 1 + len(alias.Via)
		}
		if _, aliases := r.book.Size(); aliases > MaxAliases+overrun || names > maxAliasItems+4*overrun {
			t.Errorf("depth %d: %d aliases with %d names", depth, aliases, names)
		}
		if r.mayAsk("h0.n0.test") || !r.mayAsk(policy.Name(fmt.Sprintf("h0.n%d.test", lookups-1))) {
			t.Errorf("depth %d: the alias that ends first has to go first", depth)
		}
	}
}
