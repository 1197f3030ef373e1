package enforce

import (
	"crypto/sha256"
	"fmt"
	"strings"

	"fastlet-egress/internal/policy"
	"fastlet-egress/nft"
	"fastlet-egress/subjects/leases"
	"fastlet-egress/subjects/state"
)

// wholeView is the view as a rebuild takes it.
func wholeView(v *state.View) nft.Change {
	whole := nft.Change{Topology: topologyOf(v)}
	for s := range v.Subjects() {
		whole.Put = append(whole.Put, kernelSubject(v, s))
		whole.Grant = append(whole.Grant, heldLeases(s)...)
	}
	return whole
}

func topologyOf(v *state.View) *nft.Topology {
	return &nft.Topology{Nets: v.Pod.SlotNets, BridgePorts: v.BridgePorts, Trusted: v.Trusted, Routing: v.Routing}
}

func kernelSubject(v *state.View, s *state.Subject) nft.Subject {
	fingerprint := fingerprintOf(&s.Registration, v.Overlay)
	fingerprint.zone = s.Zone
	k := nft.Subject{
		UID: s.UID, Addr: s.Network.Addr, Gateway: s.Network.Gateway, Device: s.Network.HostVeth, MAC: nft.MAC(s.PeerMAC),
		Zone: nft.Zone(s.Zone), Fingerprint: fingerprint.String(),
	}
	if s.Active() {
		rules := v.RulesOf(s)
		k.Policy, k.Proxied, k.Intercepted, k.Generation = s.Policy, rules.Proxied(), rules.Intercepted(), nft.Generation(s.Generation)
	}
	return k
}

// heldLeases lists the elements that the kernel may hold for a subject, which may be nil.
func heldLeases(s *state.Subject) []nft.LeaseElement {
	if !s.Active() {
		return nil
	}
	return kernelLeases(s, s.Book.Held())
}

func kernelLeases(s *state.Subject, elements []leases.Element) []nft.LeaseElement {
	list := make([]nft.LeaseElement, len(elements))
	for i, e := range elements {
		list[i] = nft.LeaseElement{Source: s.Network.Addr, LeaseKey: e.LeaseKey, Until: e.Until, Held: e.Held}
	}
	return list
}

// fingerprint is kept in the kernel with each subject. A record is written before
// or after the kernel changes, never with it, so after a crash only the
// fingerprint can say what the kernel was really enforcing.
type fingerprint struct {
	fence, policy, overlay string // digests
	peerMAC                state.MAC
	quarantined            bool // in case the disk has refused the marker file
	zone                   uint16
}

// The format must stay as it is, because a start reads what an older release wrote.
const (
	fingerprintFormat = "binding %s policy %s overlay %s mac %x"
	zoneFormat        = " zone %d"
	quarantinedSuffix = " quarantined"
)

func fingerprintOf(s *state.Registration, overlay *policy.Overlay) fingerprint {
	digest := func(format string, args ...any) string {
		sum := sha256.Sum256(fmt.Appendf(nil, format, args...))
		return fmt.Sprintf("%x", sum[:8])
	}
	return fingerprint{
		fence: digest("%q %q %q", s.UID, s.Incarnation, s.Attachment), policy: digest("%d %v", s.Revision, s.Policy), overlay: digest("%s", overlay.Digest),
		peerMAC: s.PeerMAC, quarantined: s.Quarantined,
	}
}

func (f fingerprint) String() string {
	text := fmt.Sprintf(fingerprintFormat, f.fence, f.policy, f.overlay, f.peerMAC[:])
	if f.zone != 0 {
		text += fmt.Sprintf(zoneFormat, f.zone)
	}
	if f.quarantined {
		text += quarantinedSuffix
	}
	return text
}

func parseFingerprint(text string) (f fingerprint) {
	var mac []byte
	_, _ = fmt.Sscanf(text, fingerprintFormat+zoneFormat, &f.fence, &f.policy, &f.overlay, &mac, &f.zone) // a part that is missing matches nothing
	copy(f.peerMAC[:], mac)
	f.quarantined = strings.HasSuffix(text, quarantinedSuffix)
	return f
}
