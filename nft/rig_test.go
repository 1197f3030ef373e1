package nft_test

import (
	"context"
	"net/netip"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"fastlet-egress/internal/policy"
	"fastlet-egress/nft"
	"fastlet-egress/verify/isolate"
	"fastlet-egress/verify/lab"
)

func TestMain(m *testing.M) { isolate.Main(m) }

// rig is a table in a lab's pod, with no daemon.
type rig struct {
	*lab.Lab
	t     *testing.T
	cfg   nft.Config
	table *nft.Table
}

func newRig(t *testing.T, adjust ...func(*nft.Config)) *rig {
	t.Helper()
	t.Parallel()
	r := &rig{Lab: lab.New(t), t: t, cfg: nft.Config{SlotInterface: lab.Bridge, DNSPort: 15353, ProxyPort: 15354, MaxFlows: 4096, PodInterfaces: []string{"eth*"}}}
	for _, change := range adjust {
		change(&r.cfg)
	}
	r.reopen()
	r.must(r.table.Rebuild(&policy.Overlay{}, nft.Change{}))
	return r
}

// reopen acts as a restarted process, which knows nothing of what the kernel holds.
func (r *rig) reopen() {
	r.t.Helper()
	r.must(r.Pod.Do(func() (err error) {
		r.table, err = nft.Open(r.cfg)
		return err
	}))
	r.t.Cleanup(r.table.Close)
}

func (r *rig) must(err error) {
	r.t.Helper()
	if err != nil {
		r.t.Fatal(err)
	}
}

// subject describes a sandbox. With no rules it is denying.
func subject(box *lab.Sandbox, rules string, generation nft.Generation) nft.Subject {
	s := nft.Subject{UID: box.UID, Addr: addr(box.IP), Gateway: addr(lab.Gateway), Device: box.Veth, Fingerprint: "of " + box.UID}
	if rules != "" {
		s.Policy, s.Generation = policy.MustParse(rules), generation
	}
	return s
}

func put(subjects ...nft.Subject) nft.Change { return nft.Change{Put: subjects} }

func (r *rig) commit(changes ...nft.Change) {
	r.t.Helper()
	r.must(r.table.Commit(changes...))
}

func (r *rig) stage(overlay *policy.Overlay) *nft.StagedOverlay {
	r.t.Helper()
	staged, err := r.table.Stage(overlay)
	r.must(err)
	for !staged.Filled() {
		r.must(r.table.Fill(staged))
	}
	return staged
}

func (r *rig) read() map[netip.Addr]*nft.Installed {
	r.t.Helper()
	installed, err := r.table.Read()
	r.must(err)
	return installed
}

func (r *rig) drops() map[nft.DropReason]uint64 {
	r.t.Helper()
	drops, err := r.table.Drops()
	r.must(err)
	return drops
}

// denials counts policy drops only, since new devices also send IPv6 packets of their own.
func (r *rig) denials() (sum uint64) {
	drops := r.drops()
	return drops[nft.DropInactive] + drops[nft.DropDenyAlways] + drops[nft.DropDenySet] + drops[nft.DropDefault]
}

func (r *rig) expect(want lab.Outcome, box *lab.Sandbox, addresses ...string) {
	r.t.Helper()
	for _, address := range addresses {
		if got := box.CountedUDP(address, r.denials); got != want {
			r.t.Fatalf("%s to %s: %s, want %s", box.UID, address, got, want)
		}
	}
}

func (r *rig) passes(box *lab.Sandbox, addresses ...string) {
	r.t.Helper()
	r.expect(lab.Passes, box, addresses...)
}

func (r *rig) dropped(box *lab.Sandbox, addresses ...string) {
	r.t.Helper()
	r.expect(lab.Dropped, box, addresses...)
}

// listing is the ruleset as a sorted list of its objects, without the counts.
func (r *rig) listing() []string {
	r.t.Helper()
	var objects []string
	for _, family := range []string{"inet", "bridge", "arp"} {
		_, body, _ := strings.Cut(r.Nft("--stateless", "list", "table", family, lab.Table), "\n")
		for object := range strings.SplitSeq(body, "\n\t}") {
			// The overlay's sets alternate between two names.
			objects = append(objects, bank.ReplaceAllString(withoutDynamicElements(strings.TrimSpace(object)), ""))
		}
	}
	slices.Sort(objects)
	return objects
}

// withoutDynamicElements leaves out what packets have added to a set.
func withoutDynamicElements(object string) string {
	if strings.Contains(object, "flags dynamic") {
		object, _, _ = strings.Cut(object, "\n\t\telements")
	}
	return object
}

var bank = regexp.MustCompile(`_[ab]\b`)

// background runs a listener until the test ends.
func (r *rig) background(run func(context.Context) error) {
	done := make(chan error, 1)
	go func() { done <- run(r.t.Context()) }()
	r.t.Cleanup(func() { r.must(<-done) })
}

func receive[T any](t *testing.T, from <-chan T) (value T) {
	t.Helper()
	select {
	case value = <-from:
	case <-time.After(lab.Patience):
		t.Fatal("nothing was reported")
	}
	return value
}

func addr(text string) netip.Addr { return netip.MustParseAddr(text) }

func list(t *testing.T, targets ...string) policy.List {
	t.Helper()
	var builder policy.ListBuilder
	for i, text := range targets {
		target, err := policy.ParseTarget(text)
		if err != nil {
			t.Fatal(err)
		}
		builder.Add(target, "test", i+1)
	}
	return builder.List()
}

// nth is every second address from 10.0.0.0 on, so no two of them merge.
func nth(n int) netip.Addr {
	return netip.AddrFrom4([4]byte{10, byte(n >> 15), byte(n >> 7), byte(n << 1)})
}
