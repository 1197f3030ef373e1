package subjects

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"math/rand/v2"
	"net/netip"
	"slices"
	"time"

	"go.uber.org/zap"

	"fastlet-egress/internal/policy"
	"fastlet-egress/nft"
	"fastlet-egress/subjects/leases"
	"fastlet-egress/subjects/store"
)

// stamp is kept in the kernel with each subject. A record is written before or
// after the kernel changes, never with it, so after a crash only the stamp can
// say what the kernel was really enforcing.
type stamp struct {
	binding, policy, overlay string
	mac                      nft.MAC
}

const stampFormat = "binding %s policy %s overlay %s mac %x"

func stampOf(s *registration, overlay *policy.Overlay) stamp {
	digest := func(format string, args ...any) string {
		sum := sha256.Sum256(fmt.Appendf(nil, format, args...))
		return fmt.Sprintf("%x", sum[:8])
	}
	return stamp{digest("%q %q %q", s.uid, s.Incarnation, s.Attachment), digest("%d %v", s.Revision, s.Policy), digest("%s", overlay.Digest), s.mac}
}

func (s stamp) String() string {
	return fmt.Sprintf(stampFormat, s.binding, s.policy, s.overlay, s.mac[:])
}

func parseStamp(text string) (s stamp) {
	var mac []byte
	_, _ = fmt.Sscanf(text, stampFormat, &s.binding, &s.policy, &s.overlay, &mac) // what is missing matches nothing
	copy(s.mac[:], mac)
	return s
}

// Adopt puts the overlay in force, together with the recorded subjects that are
// still there, without a gap for their traffic. hadTable says whether the kernel
// had our table when the process started.
func (r *Registry) Adopt(overlay *policy.Overlay, hadTable bool) error {
	v := emptyView(r.cfg.Pod)
	v.overlay = overlay
	r.issued.Store(rand.Uint32()) // the sweep below makes any start safe; a random one makes a repeat unlikely too

	installed, err := r.Kernel.Read()
	if err != nil {
		return err
	}
	quarantined, err := r.Store.Quarantined()
	if err != nil {
		return fmt.Errorf("listing quarantined subjects: %w", err)
	}
	for uid := range quarantined {
		r.marks.setQuarantined(uid, true)
	}
	if v.pod.Sidecar {
		err = r.adoptPod(v, installed)
	} else {
		err = r.adoptSlots(v, installed, hadTable)
	}
	if err != nil {
		return err
	}

	v.issued = r.issued.Load()
	if err := r.Kernel.Rebuild(overlay, v.whole()); err != nil {
		return err
	}
	r.current.Store(v)
	r.trusted.enforced.Store(true)
	// Not every flow has a generation to be found by, and an address's next tenant must inherit none.
	closed := func(source netip.Addr) bool {
		// A process that died between a removal and its purge has left no subject in the kernel.
		// Flows from before our table, as under OpenSandbox's egress, are left for their subject to judge.
		return hadTable && !v.at(source).isActive() && (installed[source] != nil || v.inSlots(source) && !slices.Contains(v.pod.Addrs, source))
	}
	if err := r.sweep(closed); err != nil {
		return err
	}
	for uid := range v.byUID {
		r.blocks.seed(uid)
	}
	r.Log.Info("enforcing", zap.Int("adoptedSubjects", len(v.byUID)))
	return nil
}

func (r *Registry) adoptSlots(v *view, installed map[netip.Addr]*nft.Installed, hadTable bool) error {
	recorded, err := r.loadRecords()
	if err != nil {
		return err
	}
	for _, s := range recorded {
		r.declaredNets = withNet(r.declaredNets, s.Network)
	}
	if err := r.survey(v); err != nil {
		return err
	}
	for _, s := range recorded {
		left := installed[s.Network.Addr]
		if !hadTable {
			left = nil
		} else if left == nil || parseStamp(left.Fingerprint).binding != stampOf(&s, v.overlay).binding {
			continue // it was being removed, or had not got as far as the kernel
		}
		if v.byAddr[s.Network.Addr] == nil && r.reattach(v, &s) {
			v.put(r.adopt(v, s, left))
		}
	}
	return nil
}

// loadRecords returns the records that say where their subject is, newest first.
func (r *Registry) loadRecords() (recorded []registration, err error) {
	written, err := r.Store.Records()
	if err != nil {
		return nil, fmt.Errorf("listing stored subjects: %w", err)
	}
	for _, uid := range slices.SortedFunc(maps.Keys(written), func(a, b string) int { return written[b].Compare(written[a]) }) {
		record, err := r.Store.Load(uid)
		switch {
		case errors.Is(err, fs.ErrNotExist):
		case err != nil:
			r.marks.setUnreadable(uid, true)
			r.Log.Error("a stored policy cannot be read; its subject will be denied by default", zap.String("subject", uid), zap.Error(err))
		case record.Network.Check() == nil:
			recorded = append(recorded, registration{uid: uid, Record: record, quarantined: r.marks.isQuarantined(uid), unreplayed: true})
		}
	}
	return recorded, nil
}

// adopt carries on with a subject. left is what the kernel has of it, or nil if the table was gone.
func (r *Registry) adopt(v *view, recorded registration, left *nft.Installed) *subject {
	if left != nil {
		recorded.mac = parseStamp(left.Fingerprint).mac // the sandbox may have given its end a sibling's since
	}
	s := &subject{registration: recorded}
	if left != nil && left.Generation == 0 && !s.quarantined {
		s.Ready = false // the kernel had closed it; the replay decides
	}
	if !s.active() {
		return s
	}

	stored, err := r.Store.LoadBook(s.uid)
	if err != nil {
		r.Log.Warn("a lease book cannot be read; its leases go at the next change", zap.String("subject", s.uid), zap.Error(err))
	}
	if stored.Fence != s.Fence {
		stored = store.Book{}
	}
	r.bindings++
	s.binding, s.book = r.bindings, leases.Restore(r.cfg.LeaseGrace, stored.Claims, time.Now())

	then, now := stamp{}, stampOf(&recorded, v.overlay)
	if left != nil {
		then, s.generation = parseStamp(left.Fingerprint), left.Generation
	}
	reloaded := left != nil && then.overlay != now.overlay
	revised := left != nil && then.policy != now.policy
	mode := leases.Keep
	if reloaded || stored.Overlay != v.overlay.Digest {
		mode = leases.DropAll
	}
	if left == nil {
		s.generation = r.nextGeneration(0)
	}
	rejudge := revised && s.DropEstablished || (revised || reloaded) && v.dropsEstablished(s)
	r.rework(v, s, rejudge || left != nil && left.HalfChanged, mode)
	if then == now {
		s.book.Adopt(openingsOf(left.Leases))
	}
	return s
}

func openingsOf(held []nft.LeaseElement) []leases.Element {
	openings := make([]leases.Element, len(held))
	for i, lease := range held {
		openings[i] = leases.Element{LeaseKey: lease.LeaseKey, Until: lease.Until, Held: true}
	}
	return openings
}

// parkUnreplayed closes the adopted subjects that the Fastlet does not confirm
// in time. Their removal may have been sent while we were down.
func (r *Registry) parkUnreplayed(ctx context.Context) {
	if !sleep(ctx, r.cfg.ReplayWindow) {
		return
	}
	for uid := range r.view().byUID {
		_ = r.withSubject(ctx, uid, func(s *subject) error { // fails only when we are stopping
			if s != nil && s.unreplayed {
				r.park(s, fmt.Sprintf("the Fastlet has not replayed it within %s", r.cfg.ReplayWindow))
			}
			return nil
		})
	}
}
