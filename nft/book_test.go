package nft_test

import (
	"fmt"
	"net/netip"
	"slices"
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

// lookUp answers a lookup of a.test.
func (r *bookRig) lookUp(ttl time.Duration, address string) {
	r.t.Helper()
	answer := policy.Resolution{Name: "a.test", Addrs: []policy.TimedAddr{{Addr: addr(address), Expires: time.Now().Add(ttl)}}}
	edit, _ := r.book.Admit(r.rules, []leases.Answer{{Resolution: answer}}, time.Now())
	r.apply(nft.Change{}, edit)
}

func TestGraceKeepsOnlyTheFlowsThatTheNewPolicyAllows(t *testing.T) {
	wide := lab.DefaultDeny(lab.Allow("a.test"))
	for name, narrow := range map[string]string{
		"the name is narrowed to a port":  lab.DefaultDeny(lab.Allow("a.test", 443)),
		"the name is narrowed to a range": allowPorts("a.test", "1-4095"),
		"a port is denied":                lab.DefaultDeny(lab.Deny(lab.Web, 8080), lab.Allow("a.test")),
	} {
		t.Run(name, func(t *testing.T) {
			r := newBookRig(t, wide)
			r.lookUp(time.Minute, lab.Web)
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

func allowPorts(target, portRange string) string {
	return fmt.Sprintf(`{"egress":[{"action":"allow","target":%q,"ports":[%q]}]}`, target, portRange)
}

// verdictOnSYN is whether a first TCP packet gets through, whether or not a server listens.
func (r *rig) verdictOnSYN(box *lab.Sandbox, address string, port int) lab.Outcome {
	r.t.Helper()
	before := r.denials() + r.drops()[nft.DropPortDeny]
	attempt, err := box.Begin(true, 0, netip.AddrPortFrom(addr(address), uint16(port)))
	if err != nil {
		return lab.Passes // the world has refused it already
	}
	defer attempt.Close()
	outcome := lab.Dropped
	r.Eventually("the packet is answered or counted", func() bool {
		if attempt.Heard() != lab.Dropped {
			outcome = lab.Passes
		}
		return outcome == lab.Passes || r.denials()+r.drops()[nft.DropPortDeny] > before
	})
	return outcome
}

func (r *rig) expectPorts(want lab.Outcome, box *lab.Sandbox, address string, ports ...int) {
	r.t.Helper()
	for _, port := range ports {
		if got := r.verdictOnSYN(box, address, port); got != want {
			r.t.Errorf("%s:%d: %s, want %s", address, port, got, want)
		}
	}
}

func TestALeaseForAPortRange(t *testing.T) {
	r := newBookRig(t, allowPorts("a.test", "1000-20001"))
	r.lookUp(time.Minute, lab.Web)
	// Both ends, and the first and the last port in blocks of each size.
	r.expectPorts(lab.Passes, r.box, lab.Web, 1000, 1007, 1008, 1023, 1024, 4095, 4096, 16383, 16384, 19999, 20001)
	r.expectPorts(lab.Dropped, r.box, lab.Web, 992, 999, 20002, 20479, 65535)
	r.expectPorts(lab.Dropped, r.box, lab.Web2, 8080)
	r.box.DroppedUDP(lab.Web, lab.UDPPort)

	var read []policy.LeaseKey
	for _, element := range r.read()[addr(r.box.IP)].Leases {
		read = append(read, element.LeaseKey)
	}
	if ports := policy.LeaseOf(slices.Values(read), true).Ports; ports.String() != "1000-20001" {
		t.Errorf("the next process would adopt %s", ports)
	}
}

func TestUnderAllowOutOnlyTCPOutlastsTheTTL(t *testing.T) {
	r := newBookRig(t, `{"allow_out":["a.test"]}`)
	r.lookUp(time.Hour, lab.Web)
	r.lookUp(0, lab.Web2)
	r.passes(r.box, lab.Web)
	r.dropped(r.box, lab.Web2)
	r.box.Passes(lab.Web2, 443)
}
