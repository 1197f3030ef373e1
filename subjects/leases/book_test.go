package leases

import (
	"slices"
	"testing"
	"time"

	"fastlet-egress/internal/policy"
)

const (
	allowA    = "deny; allow a.test"
	allowOutA = `{"allow_out":["a.test"]}`
)

func TestWhatALookupEarns(t *testing.T) {
	for _, c := range []struct {
		rules, chain string
		allowed      bool
		want         string
	}{
		{allowA, "a.test cdn.test", true, "open"},
		{allowA, "b.test", false, ""},
		{allowA, "a.test never.test", false, ""},
		{allowA + "; deny cdn.test", "a.test cdn.test", false, ""},
		{allowA + " 80,443", "a.test", true, "80, 443"},
		{"allow; deny cdn.test", "always.test cdn.test", true, "always"},
		{"allow", "a.test", true, ""},
		{`{"dns":["192.0.2.53"]}`, "a.test", true, ""},
		{`{"dns":["192.0.2.53"]}`, "always.test", true, "always"},
	} {
		t.Run(c.rules+" "+c.chain, func(t *testing.T) {
			r := newRig(t, c.rules)
			if got := r.lookUp(c.chain, time.Minute, web, internal); got != c.allowed {
				t.Errorf("allowed: %t", got)
			}
			r.holds(web, c.want)
			r.holds(internal, "")
		})
	}
}

func TestLifetime(t *testing.T) {
	for rules, lasts := range map[string]time.Duration{allowA: 100*time.Second + grace, allowOutA: 100 * time.Second} {
		r := newRig(t, rules)
		r.lookUp("a.test", 100*time.Second, web)
		r.lookUp("a.test", time.Second, web)
		r.pass(lasts - 1)
		r.holds(web, "open")
		r.pass(1)
		r.holds(web, "")
	}
	r := newRig(t, allowOutA)
	if !r.lookUp("a.test", 0, web) {
		t.Error("a TTL of 0 is denied")
	}
	r.holds(web, "")
}

func TestAnEditCountsOnlyOnceApplied(t *testing.T) {
	r := newRig(t, allowA)
	answer := r.answer("a.test cdn.test", time.Minute, web)
	edit, _ := r.book.Admit(r.rules, []Answer{answer}, r.now)
	if r.book.Covers(r.rules, answer, r.now) || r.mayAsk("cdn.test") || r.book.Version() != 0 {
		t.Fatal("the book is ahead of the kernel")
	}
	r.commit(edit)
	r.book.Rework(rulesOf("deny"), DropAll, r.now)
	if !r.book.Covers(r.rules, answer, r.now) || !r.mayAsk("cdn.test") || r.book.Version() == 0 {
		t.Fatal("the book is not as the kernel has it")
	}
}

func TestAliases(t *testing.T) {
	r := newRig(t, allowA+" 443")
	if r.mayAsk("cdn.test") || r.lookUp("cdn.test", time.Minute, web2) {
		t.Fatal("an alias before any lookup")
	}
	r.lookUp("a.test cdn.test", time.Minute, web)
	if !r.lookUp("cdn.test edge.test", 5*time.Minute, web2) || !r.mayAsk("edge.test") {
		t.Fatal("the chain cannot be followed")
	}
	r.holds(web2, "443")
	if r.pass(time.Minute + grace); r.mayAsk("cdn.test") {
		t.Fatal("the alias outlives its CNAME")
	}

	r.change(allowA+"; deny cdn.test", Keep)
	r.holds(web2, "")
	if r.mayAsk("edge.test") {
		t.Fatal("the alias outlives its chain")
	}
}

func TestAnAliasLiftsOnlyTheDefault(t *testing.T) {
	r := newRig(t, "deny; deny edge.test")
	r.lookUp("always.test cdn.test edge.test", time.Minute, web)
	if !r.mayAsk("cdn.test") || r.mayAsk("edge.test") || r.lookUp("cdn.test edge.test", time.Minute, web2) {
		t.Fatal("only the name in allow.always may lead through a denied one")
	}
	r.holds(web2, "")
}

func TestChanges(t *testing.T) {
	for _, c := range []struct {
		from, to string
		mode     Mode
		want     string
		alias    bool
	}{
		{allowA, "deny; allow *.test", Keep, "open", true},
		{allowA, allowA + " 443", Keep, "443", true},
		{allowA + " 443", allowA, Keep, "open", true},
		{allowA, "deny; allow b.test", Keep, "", false},
		{allowA, allowA + "; deny cdn.test", Keep, "", false},
		{"allow", allowA, Keep, "open", true},
		{allowA, allowA, Rejudge, "open", true},
		{allowA, allowA, DropAll, "", false},
		{`{"dns":["192.0.2.53"]}`, allowA, Keep, "", false},
	} {
		t.Run(c.from+" to "+c.to, func(t *testing.T) {
			r := newRig(t, c.from)
			r.lookUp("a.test cdn.test", time.Minute, web)
			r.change(c.to, c.mode)
			r.holds(web, c.want)
			if r.mayAsk("cdn.test") != c.alias {
				t.Errorf("want alias: %t", c.alias)
			}
		})
	}
}

func TestATenantPolicyDropsNamesEvenIfItsServersAreForbidden(t *testing.T) {
	r := newRig(t, allowA)
	r.lookUp("a.test", time.Minute, web)
	r.change(`{"dns":["10.0.0.53"]}`, Keep)
	r.change(allowA, Keep)
	r.holds(web, "")
}

func TestAChangeLeavesAKeptLeaseAlone(t *testing.T) {
	r := newRig(t, allowA)
	r.lookUp("a.test", time.Minute, web)
	if edit := r.change(allowA+"; allow b.test", Keep); len(edit.Grant)+len(edit.Revoke) > 0 {
		t.Fatalf("%+v", edit)
	}
}

func TestADroppedNameOnlyKeepsItsFlows(t *testing.T) {
	r := newRig(t, allowA)
	r.lookUp("a.test", time.Minute, web)
	r.change(allowA, DropAll)
	r.use(web, LiveTCP, time.Hour)
	r.change(allowA, Rejudge)
	r.holds(web, "")
	graceKey := policy.LeaseKey{Addr: web, Kind: policy.GraceForOpenFlows}
	if !r.book.Remembered(r.rules, web, r.now).Open || !r.kernel[graceKey].After(r.now) {
		t.Fatal("the open flow would end")
	}
	r.change("deny", Rejudge)
	if r.book.Remembered(r.rules, web, r.now).Open || len(r.kernel) > 0 {
		t.Fatal("the open flow would go on")
	}
	if r.use(web, Unused, time.Minute); r.book.Knows(web) {
		t.Fatal("the name outlives its flow")
	}
}

func TestOnlyLiveTCPRenews(t *testing.T) {
	for _, c := range []struct {
		rules string
		use   Use
		want  string
	}{{allowA, LiveTCP, "open"}, {allowA, Open, ""}, {allowA, Unused, ""}, {allowOutA, LiveTCP, ""}} {
		r := newRig(t, c.rules)
		r.lookUp("a.test", time.Minute, web, web2)
		r.use(web, c.use, time.Hour)
		r.change(c.rules, Keep)
		r.holds(web, c.want)
		r.holds(web2, "")
		r.use(web, Unused, 2*time.Minute)
		r.holds(web, "")
	}
}

func TestRenewalGrantsWhatItRevives(t *testing.T) {
	r := newRig(t, allowA)
	r.lookUp("a.test", 0, web)
	r.use(web, Open, grace+30*time.Second) // the book keeps the name, and forgets the element
	r.use(web, LiveTCP, 30*time.Second)
	r.lookUp("a.test", 0, web)
	r.holds(web, "open")
}

func TestDeniedAddresses(t *testing.T) {
	const denyOut = `{"deny_out":["bad.test"]}`
	r := newRig(t, denyOut)
	r.block("other.test", time.Minute, web2)
	r.holds(web2, "")
	r.block("bad.test", time.Minute, web)
	r.change(denyOut, DropAll)
	r.holds(web, "blocked")
	r.change(`{"allow_out":["bad.test"]}`, Rejudge)
	r.holds(web, "")
}

func TestRestart(t *testing.T) {
	r := newRig(t, allowA)
	r.lookUp("a.test cdn.test", time.Minute, web)
	saved := r.book.Save()
	r.lookUp("a.test", time.Minute, web2)
	held := r.book.Held()

	r.book, _ = Restore(grace, saved, r.now).Rework(r.rules, Keep, r.now)
	r.book.Adopt(held)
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
	r.book = Restore(grace, []Saved{{Addr: web, Name: "a.test", Expires: r.now.Add(time.Hour)}}, r.now)
	r.change(allowA, Keep)
	r.holds(web, "open")
	r.pass(policy.MaxTTL + grace)
	r.holds(web, "")
}
