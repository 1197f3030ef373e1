package nft

import (
	"encoding/binary"
	"net/netip"
	"slices"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"
)

// A packet that is dropped on its way to the proxy no longer shows where it was
// sent, and leaves no conntrack entry. NFLOG can add the flow only in some
// kernels, so the rule that samples such a packet also notes its flow in a set.
const (
	redirectsKept = 2 * time.Second
	maxRedirects  = 8192

	// redirectsFresh is less than the time between two batches of samples.
	redirectsFresh = 50 * time.Millisecond
)

var packetSourcePort = headerField(expr.PayloadBaseTransportHeader, 0, nftables.TypeInetService)

func (l *layout) declareRedirects(f *family) *set {
	key := append(slices.Clone(l.subjectKey), packetSourcePort, f.destination, flowPort)
	s := l.declare(newSet(l.inet, "sampled_redirects"+f.suffix, key...), "where the latest samples were sent")
	s.Dynamic, s.HasTimeout, s.Timeout, s.Size = true, true, redirectsKept, maxRedirects
	return s
}

func (l *layout) addSampling(w chainWriter, reason DropReason) {
	if slices.Contains(anonymousDrops, reason) {
		w.add("", l.sample(reason))
		return
	}
	w.add("", flowStatus.hasNone(statusRedirect), l.sample(reason))
	for _, f := range l.families {
		note := l.redirects[f]
		w.add("", isRedirected, f.is, l.sample(reason), note.loadKey(),
			clause{&expr.Dynset{SrcRegKey: scratch, SetName: note.Name, Operation: unix.NFT_DYNSET_OP_UPDATE}})
	}
}

// Redirects finds the original destinations of sampled packets. Only one goroutine may use it.
type Redirects struct {
	table  *Table
	read   time.Time
	sentTo map[netip.AddrPort]netip.AddrPort // by source; zero if a source has several
}

// Redirects returns a new reader of the sets of sampled redirects.
func (t *Table) Redirects() *Redirects { return &Redirects{table: t} }

// Undo gives a sample the destination that its sender asked for, if that can be told.
func (r *Redirects) Undo(sample Sample) Sample {
	if sample.Protocol != unix.IPPROTO_TCP || sample.Destination.Port() != r.table.ProxyPort {
		return sample
	}
	if time.Since(r.read) > redirectsFresh {
		r.refresh()
	}
	source := sample.Source
	if len(r.table.subjectKey) == 0 {
		source = netip.IPv4Unspecified()
	}
	if to := r.sentTo[netip.AddrPortFrom(source, sample.sourcePort)]; to.IsValid() {
		sample.Destination = to
	}
	return sample
}

// refresh reads the sets again. It ignores errors, which only cost a sample its original destination.
func (r *Redirects) refresh() {
	r.read, r.sentTo = time.Now(), map[netip.AddrPort]netip.AddrPort{}
	s, err := dial()
	if err != nil {
		return
	}
	defer s.close()
	reader := &Table{layout: r.table.layout, socket: s} // the table's own socket belongs to the writer's goroutine
	for _, noted := range r.table.redirects {
		_ = reader.eachElement(noted, func(key []byte, _ attributes) {
			source, rest := reader.cutSource(key)
			addr, _ := netip.AddrFromSlice(rest[4 : len(rest)-4])
			from, to := netip.AddrPortFrom(source, binary.BigEndian.Uint16(rest)), netip.AddrPortFrom(addr, binary.BigEndian.Uint16(rest[len(rest)-4:]))
			if _, twice := r.sentTo[from]; twice {
				to = netip.AddrPort{}
			}
			r.sentTo[from] = to
		})
	}
}
