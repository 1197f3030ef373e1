package nft_test

import (
	"testing"
	"time"

	"fastlet-egress/internal/policy"
	"fastlet-egress/nft"
	"fastlet-egress/subjects/leases"
	"fastlet-egress/verify/lab"
)

// bookRig puts a lease book in front of the table. Nothing sweeps conntrack
// here, so what happens to a flow is the kernel's own verdict.
type bookRig struct {
	*rig
	box   *lab.Sandbox
	book  *leases.Book
	rules policy.Evaluator
}

func newBookRig(t *testing.T, rules string) *bookRig {
	t.Helper()
	r := &bookRig{rig: newRig(t), book: leases.NewBook(time.Hour)}
	r.box = r.Sandbox("a")
	r.change(rules, leases.Keep, 1)
	return r
}

func (r *bookRig) apply(change nft.Change, edit leases.Edit) {
	r.t.Helper()
	inKernel := func(elements []leases.Element) (converted []nft.LeaseElement) {
		for _, e := range elements {
			converted = append(converted, nft.LeaseElement{Source: addr(r.box.IP), LeaseKey: e.LeaseKey, Until: e.Until, Held: e.Held})
		}
		return converted
	}
	change.Grant, change.Revoke = inKernel(edit.Grant), inKernel(edit.Revoke)
	r.commit(change)
	edit.Apply()
}

func (r *bookRig) change(rules string, mode leases.Mode, generation nft.Generation) {
	r.t.Helper()
	r.rules = policy.Evaluator{Pod: &policy.Pod{}, Overlay: &policy.Overlay{}, Policy: policy.MustParse(rules)}
	var edit leases.Edit
	r.book, edit = r.book.Rework(r.rules, mode, time.Now())
	r.apply(put(subject(r.box, rules, generation)), edit)
}

func (r *bookRig) lookUp(name policy.Name, ttl time.Duration, address string) {
	r.t.Helper()
	answer := policy.Resolution{Name: name, Addrs: []policy.TimedAddr{{Addr: addr(address), Expires: time.Now().Add(ttl)}}}
	edit, _ := r.book.Admit(r.rules, []leases.Answer{{Resolution: answer}}, time.Now())
	r.apply(nft.Change{}, edit)
}

func TestGraceKeepsOnlyTheFlowsThatTheNewPolicyAllows(t *testing.T) {
	wide := lab.DefaultDeny(lab.Allow("a.test"))
	for name, narrow := range map[string]string{
		"the name is narrowed to a port": lab.DefaultDeny(lab.Allow("a.test", 443)),
		"a port is denied":               lab.DefaultDeny(lab.Deny(lab.Web, 8080), lab.Allow("a.test")),
	} {
		t.Run(name, func(t *testing.T) {
			r := newBookRig(t, wide)
			r.lookUp("a.test", time.Minute, lab.Web)
			allowed, forbidden := r.box.Open("tcp", lab.Web, 443), r.box.Open("tcp", lab.Web, 8080)
			r.change(wide, leases.DropAll, 1) // as a reload does
			forbidden.Continues()

			r.change(narrow, leases.Rejudge, 2)
			allowed.Continues()
			forbidden.Ended()
			r.box.Dropped(lab.Web, 443)
		})
	}
}
