package nft

import (
	"encoding/binary"
	"net/netip"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"
)

// A packet that is dropped after our redirect or kube-proxy's DNAT no longer shows where
// it was sent, and leaves no conntrack entry. NFLOG can add the flow only in some
// kernels, so the rule that samples such a packet also notes its flow in a set.
const (
	chainNoteRedirect = "note_redirect"

	redirectsKept = 2 * time.Second
	maxRedirects  = 8192

	// redirectsFresh is less than the time between two batches of samples.
	redirectsFresh = 50 * time.Millisecond
)

var packetSourcePort = headerField(expr.PayloadBaseTransportHeader, 0, nftables.TypeInetService)

func (l *layout) declareRedirects(f *family) *set {
	s := l.declareDynamicSet(l.inet, "sampled_redirects"+f.suffix, "where the latest samples were sent", redirectsKept,
		f.packetSource, packetSourcePort, f.packetDestination, f.destination, flowPort)
	s.Size = maxRedirects
	return s
}

func (l *layout) noteRedirectChain() fixedChain {
	return regularChain(l.inet, chainNoteRedirect, func(w chainWriter) {
		for _, f := range l.families {
			for _, transport := range tcpAndUDP {
				w.add("", f.is, transport, l.redirects[f].write(unix.NFT_DYNSET_OP_UPDATE))
			}
		}
	})
}

// Redirects finds the original destinations of sampled packets. Only one goroutine may use it.
type Redirects struct {
	table  *Table
	read   time.Time
	sentTo map[translatedPacket]netip.AddrPort // zero if there are several
}

// translatedPacket is what a sample and an element of the set have in common.
type translatedPacket struct {
	source      netip.AddrPort
	destination netip.Addr
}

// Redirects returns a new reader of the sets of sampled redirects.
func (t *Table) Redirects() *Redirects { return &Redirects{table: t} }

// Undo gives a sample the destination that its sender asked for, if that can be told.
func (r *Redirects) Undo(sample Sample) Sample {
	if !sample.translated {
		return sample
	}
	if time.Since(r.read) > redirectsFresh {
		r.refresh()
	}
	packet := translatedPacket{netip.AddrPortFrom(sample.Source, sample.sourcePort), sample.Destination.Addr()}
	if to := r.sentTo[packet]; to.IsValid() {
		sample.Destination = to
	}
	return sample
}

// refresh reads the sets again. It ignores errors, which only cost a sample its original destination.
func (r *Redirects) refresh() {
	r.read, r.sentTo = time.Now(), map[translatedPacket]netip.AddrPort{}
	s, err := dial()
	if err != nil {
		return
	}
	defer s.close()
	reader := &Table{layout: r.table.layout, socket: s} // the table's own socket belongs to the writer's goroutine
	for f, noted := range r.table.redirects {
		_ = reader.eachKey(noted, func(key []byte, _ attributes) {
			packet, to := parseRedirect(f, key)
			if _, twice := r.sentTo[packet]; twice {
				to = netip.AddrPort{}
			}
			r.sentTo[packet] = to
		})
	}
}

func parseRedirect(f *family, key []byte) (packet translatedPacket, sentTo netip.AddrPort) {
	next := func(size int) (value []byte) {
		value, key = key[:size], key[align(size):]
		return value
	}
	nextAddr := func() netip.Addr {
		addr, _ := netip.AddrFromSlice(next(int(f.destination.datatype.Bytes)))
		return addr
	}
	nextAddrPort := func() netip.AddrPort {
		addr := nextAddr()
		return netip.AddrPortFrom(addr, binary.BigEndian.Uint16(next(2)))
	}
	packet.source = nextAddrPort()
	packet.destination = nextAddr()
	return packet, nextAddrPort()
}
