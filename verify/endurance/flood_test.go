package endurance

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"golang.org/x/sys/unix"

	"fastlet-egress/verify/lab"
)

// floodPort is where the World counts packets and throws them away. The count
// is the kernel's, so no full socket buffer can hide a leak or look like a loss.
const floodPort = 7000

// target is one destination of a flood: one UDP flow, or one TCP SYN again and again.
type target struct {
	address string
	tcp     bool
}

func (to target) String() string {
	if to.tcp {
		return "tcp_" + to.address
	}
	return "udp_" + to.address
}

// flood sends to its targets in turn, as fast as one core can.
type flood struct {
	t       *testing.T
	lab     *lab.Lab
	box     *lab.Sandbox
	targets []target
	rounds  int // each target has been sent this many packets
}

func newFlood(t *testing.T, l *lab.Lab, box *lab.Sandbox, targets ...target) *flood {
	t.Helper()
	var rules strings.Builder
	for _, to := range targets {
		protocol, _, _ := strings.Cut(to.String(), "_")
		fmt.Fprintf(&rules, "ip daddr %s %s dport %d counter drop comment %q; ", to.address, protocol, floodPort, to)
	}
	l.World.MustRun("nft", "table ip tally { chain in { type filter hook prerouting priority raw; "+rules.String()+"}; }")
	return &flood{t: t, lab: l, box: box, targets: targets}
}

var tallyRule = regexp.MustCompile(`packets (\d+) .* comment "(.*)"`)

// arrived returns the World's counts, by the targets' names.
func (f *flood) arrived() map[string]int {
	f.t.Helper()
	counts := map[string]int{}
	for _, rule := range tallyRule.FindAllStringSubmatch(f.lab.World.MustRun("nft", "list", "table", "ip", "tally"), -1) {
		counts[rule[2]], _ = strconv.Atoi(rule[1]) // digits only
	}
	return counts
}

// checkReachable shows that every target is reached while the rules allow it.
func (f *flood) checkReachable() {
	f.t.Helper()
	f.box.PassesUDP(lab.Web, lab.UDPPort) // the neighbours are known from here on
	left := 10
	must(f.t, f.send(nil, func() bool { left--; return left >= 0 }))
	f.lab.Eventually("every target gets its packets while it is allowed", func() bool {
		arrived := f.arrived()
		for _, to := range f.targets {
			if arrived[to.String()] != f.rounds {
				return false
			}
		}
		return true
	})
}

// start floods from a core that nothing else of the test or the daemon runs on.
// A packet can only meet half of a commit if the two run side by side. The
// function it returns stops the flood, and compares the World's counts with what was sent.
func (f *flood) start(allowed ...target) (verify func()) {
	f.t.Helper()
	before, roundsBefore, core := f.arrived(), f.rounds, reserveCore(f.t)
	var stopped atomic.Bool
	done := make(chan error, 1)
	go func() { done <- f.send(core, func() bool { return !stopped.Load() }) }()
	stop := sync.OnceValue(func() error { stopped.Store(true); return <-done })
	f.t.Cleanup(func() { _ = stop() }) // verify reports the error

	return func() {
		f.t.Helper()
		must(f.t, stop())
		sent, want := f.rounds-roundsBefore, map[target]int{}
		for _, to := range allowed {
			want[to] = sent
		}
		f.box.PassesUDP(lab.Web, lab.UDPPort) // behind whatever is still on its way
		arrived := f.arrived()
		for _, to := range f.targets {
			if got := arrived[to.String()] - before[to.String()]; got != want[to] {
				f.t.Errorf("%v: %d of %d packets arrived, want %d", to, got, sent, want[to])
			}
		}
		if sent == 0 {
			f.t.Error("the flood sent nothing")
		}
		f.t.Logf("sent %d packets to each of %d denied and %d allowed targets", sent, len(f.targets)-len(allowed), len(allowed))
	}
}

func (f *flood) send(core *unix.CPUSet, more func() bool) error {
	return f.box.Do(func() error {
		if core != nil {
			var usual unix.CPUSet
			if err := errors.Join(unix.SchedGetaffinity(0, &usual), unix.SchedSetaffinity(0, core)); err != nil {
				return err
			}
			defer func() { _ = unix.SchedSetaffinity(0, &usual) }() // it was valid a moment ago
		}
		sockets, packets := make([]int, len(f.targets)), make([][]byte, len(f.targets))
		for i, to := range f.targets {
			kind, protocol, peer := unix.SOCK_DGRAM, 0, netip.MustParseAddr(to.address).As4()
			if to.tcp {
				kind, protocol, packets[i] = unix.SOCK_RAW, unix.IPPROTO_TCP, syn(netip.MustParseAddr(f.box.IP).As4(), peer)
			}
			var err error
			if sockets[i], err = unix.Socket(unix.AF_INET, kind|unix.SOCK_CLOEXEC, protocol); err != nil {
				return err
			}
			defer unix.Close(sockets[i])
			if err := unix.Connect(sockets[i], &unix.SockaddrInet4{Addr: peer, Port: floodPort}); err != nil {
				return err
			}
		}
		for ; more(); f.rounds++ {
			for i, to := range f.targets {
				if _, err := unix.Write(sockets[i], packets[i]); err != nil {
					return fmt.Errorf("flooding %v: %w", to, err)
				}
			}
		}
		return nil
	})
}

// syn is a TCP header to floodPort. Conntrack looks at its checksum.
func syn(from, to [4]byte) []byte {
	const size, flagSYN = 20, 0x02
	header := []byte{12: size / 4 << 4, 13: flagSYN, 14: 0xff, size - 1: 0}
	binary.BigEndian.PutUint16(header, floodPort)
	binary.BigEndian.PutUint16(header[2:], floodPort)
	sum := unix.IPPROTO_TCP + size
	for word := range slices.Chunk(slices.Concat(from[:], to[:], header), 2) {
		sum += int(binary.BigEndian.Uint16(word))
	}
	binary.BigEndian.PutUint16(header[16:], ^uint16(sum%0xffff))
	return header
}

// reserveCore keeps every thread in our PID namespace, and so every process that
// starts later, off one core until the test ends. With only one it returns nil.
func reserveCore(t *testing.T) *unix.CPUSet {
	t.Helper()
	var all, reserved unix.CPUSet
	must(t, unix.SchedGetaffinity(0, &all))
	if all.Count() < 2 {
		t.Log("only one core: packets cannot overlap a commit, so this run proves less")
		return nil
	}
	core := 0
	for !all.IsSet(core) {
		core++
	}
	rest := all
	rest.Clear(core)
	reserved.Set(core)
	confine(t, &rest)
	t.Cleanup(func() { confine(t, &all) })
	return &reserved
}

func confine(t *testing.T, cores *unix.CPUSet) {
	t.Helper()
	processes, err := os.ReadDir("/proc")
	must(t, err)
	for _, process := range processes {
		threads, _ := os.ReadDir("/proc/" + process.Name() + "/task") // most entries are no process
		for _, thread := range threads {
			id, _ := strconv.Atoi(thread.Name())
			if err := unix.SchedSetaffinity(id, cores); !errors.Is(err, unix.ESRCH) {
				must(t, err)
			}
		}
	}
}
