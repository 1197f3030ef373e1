package endurance

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"net"
	"net/http"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/miekg/dns"
	"github.com/vishvananda/netlink"
	"go4.org/netipx"
	"golang.org/x/sync/errgroup"

	"fastlet-egress/verify/lab"
)

const (
	// A reused address waits for a pass over conntrack, which all slots share.
	churnSlots = 64

	// heapAllowance is twice what the live heap wavers by. It comes to 260 bytes
	// a cycle, and to 9 under SOAK.
	heapAllowance = 1 << 20

	// closedBooksStay is how long the daemon may keep a closed subject's lease book, for its last flow records.
	closedBooksStay = 6 * time.Second
)

// TestChurnLeavesNothing binds, activates and removes subjects, each of which
// earns a lease and opens a flow through it.
func TestChurnLeavesNothing(t *testing.T) {
	t.Parallel()
	l := lab.New(t)
	l.World.Zone.Add("allowed.test", leased)
	l.Egress.Start()
	var slots []*slot
	for range churnSlots {
		slots = append(slots, newSlot(t, l))
	}
	empty := tracesIn(t, l)
	leavesNothing := func() {
		t.Helper()
		l.API.CloseIdle()
		eventually(t, func() string { return cmp.Diff(empty, tracesIn(t, l)) })
	}

	// This fills the pools, rings, caches and histories that have a fixed size. A long run also
	// fills the maps that forget a subject only after a while, and Go never shrinks a map.
	churn(t, slots, counted(2200, 40_000))
	leavesNothing()
	time.Sleep(closedBooksStay) // or the books would raise the first figure, and hide a leak
	heap := liveHeap(t, l)
	goroutines, descriptors := l.Metric("go_goroutines"), descriptorsOf(t, l)

	churn(t, slots, counted(4000, 120_000))
	leavesNothing()
	eventually(t, func() string {
		heapAfter := liveHeap(t, l)
		t.Logf("live heap: %.0f KiB before, %.0f KiB after", heap/1024, heapAfter/1024)
		if heapAfter > heap+heapAllowance {
			return "the live heap grew"
		}
		return ""
	})
	eventually(t, func() string {
		if nowGoroutines, nowDescriptors := l.Metric("go_goroutines"), descriptorsOf(t, l); nowGoroutines > goroutines || nowDescriptors > descriptors {
			return fmt.Sprintf("goroutines went from %v to %v, and descriptors from %d to %d", goroutines, nowGoroutines, descriptors, nowDescriptors)
		}
		return ""
	})
	if rebuilds := l.Metric("egress_nftables_rebuilds_total"); rebuilds > 0 {
		t.Errorf("%v rebuilds may have cleared away what removals left", rebuilds)
	}
}

type slot struct {
	box      *lab.Sandbox
	dns, web net.Conn
}

func newSlot(t *testing.T, l *lab.Lab) *slot {
	t.Helper()
	box := l.Sandbox("none")
	dial := func(address string, port int) net.Conn {
		conn, err := box.DialContext(context.Background(), "udp", lab.HostPort(address, port))
		must(t, err)
		t.Cleanup(func() { conn.Close() })
		return conn
	}
	return &slot{box, dial(l.Gateway(), 53), dial(leased, lab.UDPPort)}
}

func churn(t *testing.T, slots []*slot, cycles int) {
	t.Helper()
	query, err := lab.Query("allowed.test", dns.TypeA).Pack()
	must(t, err)
	var begun atomic.Int64
	workers, failed := errgroup.WithContext(context.Background())
	for _, s := range slots {
		workers.Go(func() error {
			for begun.Add(1) <= int64(cycles) && failed.Err() == nil {
				if err := s.cycle(query); err != nil {
					return fmt.Errorf("%s: %w", s.box.UID, err)
				}
			}
			return nil
		})
	}
	must(t, workers.Wait())
}

// learntFromPorts matches what the kernel notes about the slots' bridge ports. That belongs
// to the slots, which outlive the subjects, and it expires by itself.
var learntFromPorts = regexp.MustCompile(`(flags dynamic,timeout\n\s*timeout \w+\n(?:\s*comment .*\n)?)\s*elements = \{ "[^}]*\}\n`)

var churnPolicy = lab.DefaultDeny(lab.Allow("allowed.test"), lab.Allow(lab.Web), lab.Deny(deniedNet))

func (s *slot) cycle(query []byte) error {
	s.box = s.box.Reset("")
	s.box.UID = "sandbox-" + s.box.Fence.RuntimeInstanceID
	if reply := s.box.SetBinding(churnPolicy); reply.Status != http.StatusOK {
		return fmt.Errorf("binding: %v", reply)
	}
	if reply := s.box.Hook(lab.DataPlaneReady); reply.Status != http.StatusOK {
		return fmt.Errorf("activation: %v", reply)
	}
	_, err := s.dns.Write(query)
	if err = errors.Join(err, s.dns.SetReadDeadline(time.Now().Add(lab.Patience))); err == nil {
		_, err = s.dns.Read(make([]byte, dns.MinMsgSize))
	}
	if err != nil {
		return fmt.Errorf("lookup: %w", err)
	}
	if err := echoed(s.web, []byte(s.box.UID)); err != nil {
		return fmt.Errorf("using the lease: %w", err)
	}
	if reply := s.box.RemoveBinding(); reply.Status != http.StatusOK {
		return fmt.Errorf("removal: %v", reply)
	}
	return nil
}

// traces is all that a subject could leave outside the process.
type traces struct {
	Ruleset, Files []string
	Flows          []string // that a sandbox opened
}

func tracesIn(t *testing.T, l *lab.Lab) (found traces) {
	t.Helper()
	found.Ruleset = strings.Split(learntFromPorts.ReplaceAllString(l.Nft("--stateless", "list", "ruleset"), "$1"), "\n")
	must(t, filepath.WalkDir(l.Egress.StateDir, func(path string, entry fs.DirEntry, err error) error {
		// The overlay's copy changes its name just after the start.
		if err == nil && !entry.IsDir() && !strings.HasPrefix(entry.Name(), "overlay.") {
			found.Files = append(found.Files, path)
		}
		return err
	}))
	gateway := netip.MustParseAddr(l.Gateway())
	must(t, l.Pod.Do(func() error {
		flows, err := netlink.ConntrackTableList(netlink.ConntrackTable, netlink.FAMILY_V4)
		for _, flow := range flows {
			if source, _ := netipx.FromStdIP(flow.Forward.SrcIP); source != gateway && netip.PrefixFrom(gateway, 24).Contains(source) {
				found.Flows = append(found.Flows, flow.String())
			}
		}
		return err
	}))
	return found
}

func descriptorsOf(t *testing.T, l *lab.Lab) int {
	t.Helper()
	open, err := os.ReadDir(fmt.Sprintf("/proc/%d/fd", l.Egress.PID()))
	must(t, err)
	return len(open)
}

// liveHeap is the least that the heap holds over a few collections, which the
// scrapes themselves bring about.
func liveHeap(t *testing.T, l *lab.Lab) float64 {
	t.Helper()
	const collections = "go_gc_duration_seconds_count"
	least, until := math.Inf(1), l.Metric(collections)+5
	for scrapes := 0; scrapes%16 != 0 || l.Metric(collections) < until; scrapes++ {
		if least = min(least, l.Metric("go_memstats_heap_alloc_bytes")); least == 0 || scrapes > 10000 {
			t.Fatal("the metrics do not show the heap being collected")
		}
	}
	return least
}

// eventually fails the test with the last problem, unless that goes away.
func eventually(t *testing.T, problem func() string) {
	t.Helper()
	deadline := time.Now().Add(lab.Patience)
	for last := problem(); last != ""; last = problem() {
		if time.Now().After(deadline) {
			t.Fatal(last)
		}
		time.Sleep(50 * time.Millisecond)
	}
}
