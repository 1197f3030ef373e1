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
	for _, rules := range []string{allowA, allowOutA} {
		r := newRig(t, rules)
		r.lookUp("a.test", 100*time.Second, web)
		r.lookUp("a.test", time.Second, web)
		r.pass(100*time.Second + grace - 1)
		r.holds(web, "open")
		r.pass(1)
		r.holds(web, "")
	}
}

func TestUnderAllowOutOnlyTCPOutlastsTheTTL(t *testing.T) {
	for name, want := range map[string]string{"a.test": "open", "always.test": "always"} {
		r := newRig(t, allowOutA)
		r.lookUp(name+" cdn.test", 100*time.Second, web)
		r.lookUp(name, 0, web2)
		r.holds(web2, want)
		r.holdsForUDP(web2, "")
		r.pass(100*time.Second - 1)
		r.holdsForUDP(web, want)
		r.pass(1)
		r.holdsForUDP(web, "")
		if r.mayAsk("cdn.test") {
			t.Error("the alias outlasts its TTL")
		}

		r.use(web, LiveTCP, time.Hour)
		r.change(allowOutA, Rejudge)
		r.restart(r.encode())
		r.holds(web, want)
		r.holdsForUDP(web, "")
	}
}

func TestLookupsWithTTL0DoNotEachReachTheKernel(t *testing.T) {
	for _, rules := range []string{allowA, allowOutA} {
		r := newRig(t, rules)
		r.lookUp("a.test cdn.test", 0, web)
		r.pass(time.Millisecond)
		if !r.book.Covers(r.rules, r.answer("a.test cdn.test", 0, web), r.now) {
			t.Errorf("%s: not covered", rules)
		}
	}
}

func TestAPortRangeTakesFewElements(t *testing.T) {
	for ports, elements := range map[string]int{"1024-65535": 27, "1-65535": 60, "1-65534": 104, "30000-30009": 10} {
		r := newRig(t, allowA+` "`+ports+`"`)
		r.lookUp("a.test", time.Minute, web)
		r.holds(web, ports)
		if len(r.kernel) != elements {
			t.Errorf("%s: %d elements, want %d", ports, len(r.kernel), elements)
		}
	}
}

func TestLeasedNames(t *testing.T) {
	r := newRig(t, "deny; allow *.test")
	r.lookUp("old.test", 0, web)
	r.pass(grace)
	r.lookUp("b.test cdn.test", time.Minute, web, internal)
	r.lookUp("b.test", time.Minute, web)
	r.lookUp("a.test", time.Minute, web)
	if got := r.book.LeasedNames(r.rules, web, r.now); !slices.Equal(got, []policy.Name{"a.test", "b.test"}) {
		t.Errorf("got %q", got)
	}
	if got := r.book.LeasedNames(r.rules, internal, r.now); got != nil {
		t.Errorf("an internal address has the names %q", got)
	}
	r.change("deny; allow *.test", DropAll)
	if got := r.book.LeasedNames(r.rules, web, r.now); got != nil {
		t.Errorf("after a reload: %q", got)
	}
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
	}{{allowA, LiveTCP, "open"}, {allowA, Open, ""}, {allowA, Unused, ""}, {allowA, ClosedTCP, ""}, {allowOutA, LiveTCP, "open"}} {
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

func TestAReloadKeepsNothingThatItDenies(t *testing.T) {
	for _, denied := range []string{"a.test", "cdn.test", web.String()} {
		r := newRig(t, "deny; allow *.test")
		r.lookUp("a.test cdn.test", time.Minute, web)
		r.lookUp("b.test", time.Minute, web2)
		before := r.rules.Overlay

		target, err := policy.ParseTarget(denied)
		if err != nil {
			t.Fatal(err)
		}
		var feed policy.ListBuilder
		feed.Add(target, "feed", 1)
		for _, overlay := range []*policy.Overlay{{Deny: feed.List()}, before} {
			var edit Edit
			r.rules.Overlay = overlay
			r.book, edit = r.book.Rework(r.rules, Keep, r.now)
			r.commit(edit)
			r.holds(web, "")
			r.holds(web2, "open")
		}
	}
}

func TestDroppedByReload(t *testing.T) {
	const rules = allowA + " 443"
	r := newRig(t, rules)
	want := func(port uint16, want policy.Name) {
		t.Helper()
		if got, _ := r.book.DroppedByReload(r.rules, policy.Flow{Addr: web, TCP: true, Port: port}, r.now); got != want {
			t.Errorf("port %d: got %q, want %q", port, got, want)
		}
	}
	r.lookUp("a.test", policy.MaxTTL, web)
	want(443, "")
	r.change(rules, DropAll)
	r.use(web, Unused, 2*time.Minute)
	r.restart(r.encode())
	want(443, "a.test")
	want(80, "")

	r.lookUp("a.test", time.Minute, web)
	want(443, "")
	r.change(rules, DropAll)
	r.use(web, Unused, time.Minute+grace) // the lease would have ended by now
	want(443, "")
	if r.book.Knows(web) {
		t.Error("the dropped name is kept for ever")
	}
}

func TestAnHTTPRuleOpensNothingButKeepsItsName(t *testing.T) {
	r := newRig(t, allowA)
	r.lookUp("a.test", time.Minute, web)
	r.change(`{"egress":[{"action":"allow","target":"a.test","http":[{"methods":["GET"]}]}]}`, Rejudge)
	r.lookUp("a.test", time.Minute, web2)
	if len(r.kernel) > 0 || r.book.Remembered(r.rules, web, r.now).Open {
		t.Errorf("the kernel holds %v, or an open flow would go on unread", r.kernel)
	}
	if got := r.book.LeasedNames(r.rules, web2, r.now); !slices.Equal(got, []policy.Name{"a.test"}) {
		t.Errorf("got %q", got)
	}
}
