package model

import (
	"fmt"
	"net/netip"
	"slices"
	"testing"
)

// The connections that pass in the kernel, and that the proxy may take away.
const (
	hostNotAllowed     = "the policy does not allow the host"
	namelessOnWebPort  = "it is nameless on port 80 or 443"
	noPermittedAddress = "the name has no permitted address of its own"
)

// exception returns why the proxy may refuse a flow, or nothing. It knows the
// rules for names and the kernel's table, but not the proxy's.
func (r reference) exception(f flow) string {
	if f.name == "" {
		if f.web() && f.form != sshBanner {
			return namelessOnWebPort
		}
		return ""
	}
	name := r.nameOnPort(f)
	via, own := r.zone.resolve(f.name, f.to.Addr().Is6())
	if !r.through(name, via).allowed {
		return hostNotAllowed
	}
	if name.by == byDefault {
		own = []netip.Addr{f.to.Addr()} // no rule vouches for the name, so it stands for the address that the client chose
	}
	permitted := slices.ContainsFunc(own, func(addr netip.Addr) bool {
		to := flow{tcp: true, to: netip.AddrPortFrom(addr, f.to.Port())}
		v := r.table(to, r.earns(name, to))
		// A name must not lead inside the cluster by the default alone.
		return v.passes() && (v.by != "11" || name.by == byDefault || r.leasable(addr))
	})
	if !permitted && f.form != absoluteTarget {
		return noPermittedAddress
	}
	return ""
}

// checkProxyTakesNothing asks the product's evaluator about each flow twice, with the proxy off and on.
// TestModel holds the real kernel and the real proxy to the same evaluator.
func checkProxyTakesNothing(r reference, b book, flows []flow, seen *tally) error {
	off, on := compile(r), compile(r)
	off.Pod.Proxy, on.Pod.Proxy = false, true
	if off.Proxied() || !on.Proxied() {
		return nil // the setting makes no difference to this subject
	}
	for _, f := range flows {
		if !f.tcp || !compiledVerdict(off, r.zone, b, false, f).passes() {
			continue
		}
		full := f
		full.name = b.fullName(r, f)
		switch got, why := compiledVerdict(on, r.zone, b, false, f), r.exception(full); {
		case got.passes():
			seen.add("passes with the proxy too")
		case why != "":
			seen.add("the proxy takes it away: %s", why)
		default:
			return fmt.Errorf("%s passes in the kernel, but with the proxy on: %s", f, got)
		}
	}
	return nil
}

func TestWhatPassesInTheKernelPassesWithTheProxyOn(t *testing.T) {
	t.Parallel()
	seen := &tally{counts: map[string]int{}}
	eachCase(t, func(r reference, b book, flows []flow) error { return checkProxyTakesNothing(r, b, flows, seen) })
	t.Log(seen)
	if len(seeds(t, 2, 2)) > 1 && len(seen.counts) != 4 {
		t.Error("the cases do not cover passing flows and all three exceptions")
	}
}
