package lab

import (
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
)

// Sandbox is the tenant of a slot. Its Host sends from inside the slot, and its
// exported fields are what its envelopes say; a test may change them.
type Sandbox struct {
	*Host

	UID        string
	IP         string
	Veth       string // the pod's end
	Fence      Fence
	Generation int // specGeneration
}

// Fence tells one life of a sandbox from the next.
type Fence struct {
	RuntimeInstanceID string `json:"runtimeInstanceId"`
	AttachmentID      string `json:"attachmentId"`
}

// Sandbox builds a slot at the lowest free address. The daemon is not told.
func (l *Lab) Sandbox(uid string) *Sandbox {
	l.t.Helper()
	l.mu.Lock()
	// The three addresses before this one are the gateway's and Firecracker's.
	ip := l.layout.slots.Addr().Next().Next().Next().Next()
	for l.slots[ip] {
		ip = ip.Next()
	}
	l.slots[ip] = true
	l.mu.Unlock()
	if !l.layout.slots.Contains(ip.Next()) {
		l.t.Fatalf("lab: no slot left in %v", l.layout.slots)
	}
	return l.buildSlot(uid, ip)
}

func (l *Lab) buildSlot(uid string, ip netip.Addr) *Sandbox {
	l.t.Helper()
	octets := ip.As4()
	s := &Sandbox{
		Host: l.newHost("slot "+ip.String(), l.Gateway()),
		UID:  uid, IP: ip.String(), Veth: fmt.Sprintf("fh%d", int(octets[2])<<8|int(octets[3])),
		Fence: l.NewFence(), Generation: 1,
	}
	l.must(l.wireSlot(s.Host, s.IP, s.Veth))
	return s
}

// NewFence returns a fence that this lab has not used.
func (l *Lab) NewFence() Fence {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.fences++
	return Fence{fmt.Sprint("rt-", l.fences), fmt.Sprint("at-", l.fences)}
}

// Reset hands the slot as it is, open sockets and all, to a new tenant with a
// new fence. The same UID makes it a rebind. The daemon is not told.
func (s *Sandbox) Reset(uid string) *Sandbox {
	return &Sandbox{Host: s.Host, UID: uid, IP: s.IP, Veth: s.Veth, Fence: s.lab.NewFence(), Generation: 1}
}

// Rebuild destroys the slot and builds one with the same address and device
// name for a new tenant. The daemon is not told.
func (s *Sandbox) Rebuild(uid string) *Sandbox {
	s.lab.t.Helper()
	s.lab.must(s.lab.unwireSlot(s.IP, s.Veth))
	s.Close()
	return s.lab.buildSlot(uid, netip.MustParseAddr(s.IP))
}

// Destroy deletes the slot and frees its address. The daemon is not told.
func (s *Sandbox) Destroy() {
	s.lab.t.Helper()
	s.lab.must(s.lab.unwireSlot(s.IP, s.Veth))
	s.Close()
	s.lab.mu.Lock()
	defer s.lab.mu.Unlock()
	delete(s.lab.slots, netip.MustParseAddr(s.IP))
}

// AwaitStoredName waits for the lazy write of a lease book that holds a name.
// Before it, a kill loses the name behind the lease.
func (s *Sandbox) AwaitStoredName(name string) {
	s.lab.t.Helper()
	s.lab.Eventually("the lease book is stored", func() bool {
		book, _ := os.ReadFile(filepath.Join(s.lab.Egress.StateDir, "leases", s.UID+".json")) // missing at first
		return strings.Contains(string(book), name)
	})
}
