package leases

import (
	"net/netip"
	"slices"
	"testing"
	"time"
)

// refresh answers each question that is due with the same addresses.
func (r *rig) refresh(ttl time.Duration, addrs ...netip.Addr) (questions int) {
	for _, question := range r.book.DueForRefresh(r.rules, r.now) {
		answer := r.answer(string(question.Name), ttl, addrs...)
		answer.Refreshes = true
		r.admit(answer)
		questions++
	}
	return questions
}

// idle lets time pass with no flow, while DNS gives these addresses. It returns the number of lookups.
func (r *rig) idle(d, ttl time.Duration, addrs ...netip.Addr) (questions int) {
	for range d / RenewalPeriod(grace) {
		r.use(web, Unused, RenewalPeriod(grace))
		questions += r.refresh(ttl, addrs...)
	}
	return questions
}

func TestAnIdlePoolKeepsItsAddressForAnHour(t *testing.T) {
	for _, rules := range []string{allowA, allowOutA} {
		r := newRig(t, rules)
		r.lookUp("a.test cdn.test", 0, web, web2)
		r.use(web, ClosedTCP, 30*time.Second)
		r.refresh(0, web)
		fresh := netip.MustParseAddr("192.0.2.3")
		r.idle(30*time.Minute, 0, web, web2, fresh)
		r.restart(r.encode())
		if lookups := r.idle(30*time.Minute, 5*time.Minute, web, web2, fresh); lookups > 7 {
			t.Errorf("%d lookups in six TTLs", lookups)
		}
		r.holds(web, "open")
		r.holds(web2, "")
		r.holds(fresh, "")
		if rules == allowOutA {
			r.holdsForUDP(web, "")
		}

		r.idle(8*time.Minute, 5*time.Minute, web)
		r.holds(web, "")
		if !r.book.Empty() {
			t.Error("the book keeps the address")
		}
	}
}

func TestWhatEndsARefresh(t *testing.T) {
	for name, end := range map[string]func(*rig){
		"DNS gives another address": func(r *rig) { r.idle(5*time.Minute, 0, web2) },
		"a reload":                  func(r *rig) { r.change(allowA, DropAll) },
		"the name is denied":        func(r *rig) { r.change("deny", Keep); r.change(allowA, Keep) },
		"a denied CNAME": func(r *rig) {
			answer := r.answer("a.test never.test", 0, web)
			answer.Refreshes = true
			for range 10 {
				r.use(web, Unused, 30*time.Second)
				r.admit(answer)
			}
		},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, allowA)
			r.lookUp("a.test", 0, web)
			r.use(web, LiveTCP, time.Minute)
			r.idle(5*time.Minute, 0, web)
			r.holds(web, "open")

			end(r)
			late := r.answer("a.test", time.Minute, web)
			late.Refreshes = true
			r.admit(late)
			if lookups := r.idle(time.Minute, 0, web); lookups > 0 {
				t.Errorf("%d more lookups", lookups)
			}
			r.holds(web, "")
			r.holds(web2, "")
		})
	}
}

func TestWhatIsDueForRefresh(t *testing.T) {
	ipv6 := netip.MustParseAddr("2001:db8::1")
	for _, c := range []struct {
		rules string
		addr  netip.Addr
		use   Use
		want  []Question
	}{
		{allowA, web, ClosedTCP, []Question{{"a.test", false}}},
		{allowA, ipv6, ClosedTCP, []Question{{"a.test", true}}},
		{allowA, web, Open, nil},
		{allowA, web, LiveTCP, nil}, // Renew sees to that
		{"allow", web, ClosedTCP, nil},
		{allowA, internal, ClosedTCP, nil},
	} {
		r := newRig(t, c.rules)
		r.lookUp("a.test", 0, c.addr)
		r.use(c.addr, c.use, 30*time.Second)
		if got := r.book.DueForRefresh(r.rules, r.now); !slices.Equal(got, c.want) {
			t.Errorf("%+v: got %v", c, got)
		}
	}
}
