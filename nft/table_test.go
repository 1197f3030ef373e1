package nft_test

import (
	"errors"
	"net/netip"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"

	"fastlet-egress/internal/policy"
	"fastlet-egress/nft"
	"fastlet-egress/verify/lab"
)

func only(address string) string { return lab.DefaultDeny(lab.Allow(address)) }

func TestUIDsThatFlattenAlikeShareNothing(t *testing.T) {
	r := newRig(t)
	empty := r.listing()
	uids := []string{"a-b", "a_b", "A-B", "a-b-2", "a;b", `a"b`, "aéb"}
	var boxes []*lab.Sandbox
	var subjects []nft.Subject
	for n, uid := range uids {
		boxes = append(boxes, r.Sandbox(uid))
		subjects = append(subjects, subject(boxes[n], only(nth(n).String()), nft.Generation(n+1)))
	}
	eachHasItsOwn := func(from int) {
		t.Helper()
		for n := from; n < len(boxes); n++ {
			r.passes(boxes[n], nth(n).String())
			r.dropped(boxes[n], nth((n+1)%len(boxes)).String(), nth(max(n, 1)-1).Next().String())
		}
	}
	r.commit(put(subjects...))
	eachHasItsOwn(0)

	// A takeover in one transaction.
	heir := boxes[0].Reset("a.b")
	r.commit(nft.Change{Remove: uids[:1]}, put(subject(heir, only(lab.Web), 100)))
	r.passes(heir, lab.Web)
	r.dropped(heir, nth(0).String())
	eachHasItsOwn(1)

	r.commit(nft.Change{Remove: append(uids[1:], heir.UID)})
	r.dropped(heir, lab.Web)
	withoutMeters := cmpopts.IgnoreSliceElements(func(object string) bool { return strings.HasPrefix(object, "set flows") })
	if diff := cmp.Diff(empty, r.listing(), withoutMeters); diff != "" {
		t.Errorf("the removals left:\n%s", diff)
	}
}

func TestRefusedCommitChangesNothing(t *testing.T) {
	r := newRig(t)
	a, b := r.Sandbox("a"), r.Sandbox("b")
	r.commit(put(subject(a, only(lab.Web), 1)))
	before := r.listing()

	good := []nft.Change{put(subject(a, only(lab.Web2), 2), subject(b, only(lab.Web), 3)), grant(lease(a, lab.Other, time.Hour))}
	tooLong := nft.Subject{UID: strings.Repeat("x", 300), Addr: addr("172.30.0.99"), Device: "none"}
	err := r.table.Commit(append(good, put(tooLong))...)
	if !errors.As(err, new(syscall.Errno)) || errors.Is(err, nft.ErrUnknownOutcome) || !strings.Contains(err.Error(), "add chain subj_s_xxx") {
		t.Fatalf("want the kernel's refusal and its object, got %v", err)
	}
	if diff := cmp.Diff(before, r.listing()); diff != "" {
		t.Errorf("the refused commit changed:\n%s", diff)
	}

	r.commit(good...) // so the table has taken back its own idea of the kernel too
	r.passes(a, lab.Web2, lab.Other)
	r.dropped(a, lab.Web)
	r.passes(b, lab.Web)
}

func TestNextProcessReadsWhatIsInstalled(t *testing.T) {
	r := newRig(t)
	active, denying := r.Sandbox("active"), r.Sandbox("denying")
	var leases []nft.LeaseElement
	for kind := range policy.GraceForOpenFlows + 1 {
		l := held(lease(active, nth(int(kind)).String(), time.Duration(kind+1)*time.Hour))
		if l.Kind = kind; kind == policy.OpenPort {
			l.Port = 8443
		}
		leases = append(leases, l)
	}
	r.commit(put(subject(active, only(lab.Web), 0xabcd), subject(denying, "", 0)), grant(leases...))

	r.reopen()
	if existed, err := r.table.EnsureClosed(); err != nil || !existed {
		t.Fatalf("EnsureClosed = %t, %v, want it to find the table", existed, err)
	}
	r.passes(active, lab.Web)
	got := r.read()
	slices.SortFunc(got[addr(active.IP)].Leases, func(a, b nft.LeaseElement) int { return a.Addr.Compare(b.Addr) })
	want := map[netip.Addr]*nft.Installed{
		addr(active.IP):  {Fingerprint: "of active", Generation: 0xabcd, Leases: leases},
		addr(denying.IP): {Fingerprint: "of denying"},
	}
	if diff := cmp.Diff(want, got, cmpopts.EquateComparable(netip.Addr{}), cmpopts.EquateApproxTime(time.Minute)); diff != "" {
		t.Error(diff)
	}
}

func TestDeleteOpensAndEnsureClosedCloses(t *testing.T) {
	r := newRig(t)
	box := r.Sandbox("a")
	if deleted, err := r.table.Delete(); err != nil || len(deleted) != 3 {
		t.Fatalf("Delete = %q, %v, want all three tables", deleted, err)
	}
	flow := box.Open("udp", lab.Web, lab.UDPPort)
	if installed := r.read(); len(installed) > 0 {
		t.Errorf("read %v from no table", installed)
	}

	if existed, err := r.table.EnsureClosed(); err != nil || existed {
		t.Fatalf("EnsureClosed = %t, %v, want it to install the table", existed, err)
	}
	r.dropped(box, lab.Web)
	if got := flow.Counted(r.denials); got != lab.Dropped {
		t.Errorf("a flow that is older than the table %s", got)
	}
}

func TestRebuildOverForeignContent(t *testing.T) {
	r := newRig(t)
	box := r.Sandbox("a")
	overlay, state := &policy.Overlay{Deny: list(t, lab.Web2)}, put(subject(box, only("203.0.113.0/24"), 1))
	r.must(r.table.Rebuild(overlay, state))
	want := r.listing()
	r.Nft("add table inet bystander; add chain inet bystander theirs")

	for _, damage := range []string{
		"insert rule inet T forward accept; add element inet T leases_v4 { " + box.IP + " . " + lab.Other + " }",
		"flush table inet T; flush table bridge T; add chain inet T forward { policy accept; }",
		"add table inet T { flags dormant; }",
		"add element inet T subjects { 10.0.0.1 : accept }",
		"add element inet T subjects { 10.0.0.1 : jump subj_s_a }",
		"flush map inet T subjects; add element inet T subjects { " + box.IP + " : accept }",
		"flush map inet T subjects; add element inet T subjects { " + box.IP + " : goto subj_s_a }",
		"delete table inet T; delete table bridge T",
		"add chain inet T early { type filter hook forward priority -5; policy drop; }; add chain inet T extra; add counter inet T theirs; " +
			"add map inet T jumps { type ipv4_addr : verdict; elements = { 10.0.0.1 : jump extra }; }; add rule inet T early ip saddr vmap @jumps",
		// Our names on other kinds of object, as another program's table of this name has.
		"delete table inet T; add table inet T; add chain inet T dispatch { type filter hook forward priority 0; }; " +
			"add chain inet T forward; add set inet T active { type inet_service; }; add table inet opensandbox_gateway_dns",
		// With both of the overlay's places in use, it cannot be done in place.
		"add set inet T port_cap_a { type inet_service; flags interval; }; add set inet T port_cap_b { type inet_service; flags interval; }; " +
			"insert rule inet T forward tcp dport @port_cap_a tcp dport @port_cap_b accept",
	} {
		r.Nft(strings.ReplaceAll(damage, " T", " "+lab.Table))
		r.must(r.table.Rebuild(overlay, state))
		if diff := cmp.Diff(want, r.listing()); diff != "" {
			t.Errorf("after %q:\n%s", damage, diff)
		}
		r.passes(box, lab.Web)
		r.dropped(box, lab.Web2, lab.Other)
	}
	if tables := r.Nft("list", "tables"); !strings.Contains(tables, "bystander") || strings.Contains(tables, "gateway_dns") {
		t.Errorf("want other tables kept, and OpenSandbox's leftovers gone:\n%s", tables)
	}
}

func TestStaleGenerationIsJudgedAgain(t *testing.T) {
	r := newRig(t)
	box := r.Sandbox("a")
	r.commit(put(subject(box, lab.DefaultAllow(), 0xfffe)))
	allowed, forbidden := box.Open("udp", lab.Web, lab.UDPPort), box.Open("udp", lab.Other, lab.UDPPort)

	r.commit(put(subject(box, only(lab.Web), 0xfffe)))
	forbidden.Continues()

	r.commit(put(subject(box, only(lab.Web), 1)))
	for address, flow := range map[string]*lab.Flow{lab.Web: allowed, lab.Other: forbidden} {
		r.World.Push(r.World.Datagrams(address)[0], "pushed")
		if got := flow.Receives("pushed"); got != (flow == allowed) {
			t.Errorf("a reply from %s arrives: %t", address, got)
		}
	}
	allowed.Continues()
	if got := forbidden.Counted(r.denials); got != lab.Dropped {
		t.Errorf("the forbidden flow %s", got)
	}
}
