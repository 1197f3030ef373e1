package subjects

import (
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"

	"fastlet-egress/nft"
	"fastlet-egress/subjects/store"
)

// PodUID is the one subject of a sidecar. Its address is 0.0.0.0, which stands
// for all of the pod's.
const PodUID = "pod"

// adoptPod starts a sidecar's subject with the configured policy. The record only
// tells whether that is the one in the kernel, whose leases can then stay.
func (r *Registry) adoptPod(v *view, installed map[netip.Addr]*nft.Installed) error {
	if err := r.survey(v); err != nil {
		return err
	}
	// A tenant's server that a reload has since forbidden gives SERVFAIL, and must not stop a restart.
	initial, err := r.resolve(v, r.cfg.PodPolicy)
	if err != nil && (initial == nil || len(installed) == 0) {
		return fmt.Errorf("the policy in OPENSANDBOX_EGRESS_RULES or POLICY_FILE: %w", err)
	}
	s := registration{uid: PodUID, quarantined: r.marks.isQuarantined(PodUID)}
	if s.Record, err = r.Store.Load(PodUID); err != nil || s.Policy.String() != initial.String() {
		revise(&s.Record, initial, false)
	}
	s.Network, s.Ready = store.Network{Addr: netip.IPv4Unspecified()}, true

	left := installed[s.Network.Addr]
	if left != nil && left.Generation == 0 {
		left = nil // no replay will come to open it
	}
	v.put(r.adopt(v, s, left))
	r.logWarnings(PodUID, v.rules(initial).Warnings())
	r.logPodPolicy("egress.loaded", initial)
	return nil
}

// maxTrusted leaves room for the addresses of a webhook behind a rotating name.
const maxTrusted = 128

// trusted is where a sidecar's own sockets have asked to go, oldest first.
type trusted struct {
	mu       sync.Mutex
	to       []netip.AddrPort
	enforced atomic.Bool // the kernel has had a first list
}

func (t *trusted) add(to netip.AddrPort) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if !slices.Contains(t.to, to) {
		t.to = append(t.to[max(0, len(t.to)+1-maxTrusted):], to)
	}
}

func (t *trusted) list() []netip.AddrPort {
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.Clone(t.to)
}

// Trust lets the sockets that carry nft.OwnMark reach a destination that the
// settings name, even if the overlay denies it. It may be called before Adopt.
func (r *Registry) Trust(to netip.AddrPort) error {
	to = netip.AddrPortFrom(to.Addr().Unmap().WithZone(""), to.Port())
	if slices.Contains(r.view().trusted, to) {
		return nil
	}
	if r.trusted.add(to); !r.trusted.enforced.Load() {
		return nil
	}
	return r.resurvey(store.Network{})
}
