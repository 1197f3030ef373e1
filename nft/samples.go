package nft

import (
	"context"
	"encoding/binary"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"
)

// From linux/netfilter/nfnetlink_log.h.
const (
	logMessageConfig                                  = 1
	logConfigCommand, logConfigMode, logConfigTimeout = 1, 2, 4
	logBind, logCopyPacket                            = 1, 2
	logPayload, logPrefix                             = 9, 10
)

// sampleGroup is the NFLOG group that OpenSandbox's egress uses too.
const sampleGroup = 3085

// sampleBytes covers an IPv6 header or an IPv4 one with options, and the ports.
const sampleBytes = 64

// translatedSuffix follows the reason in the log prefix of a packet whose destination NAT has changed.
const translatedSuffix = " dnat"

func logSample(prefix string) clause {
	return clause{&expr.Log{
		Key:   1<<unix.NFTA_LOG_GROUP | 1<<unix.NFTA_LOG_PREFIX | 1<<unix.NFTA_LOG_SNAPLEN,
		Group: sampleGroup, Data: []byte(prefix), Snaplen: sampleBytes,
	}}
}

func (l *layout) addSampling(w chainWriter, reason DropReason) {
	if l.SampleRate.Count == 0 || !l.Has(FeatureLog) || reason == DropIPv6 || reason == DropFragmentLimit {
		return
	}
	limit := bucket{l.SampleRate, uint32(l.SampleRate.Count)}.within()
	within := clause{limit}
	if l.samples != nil && !slices.Contains(anonymousDrops, reason) {
		within = l.samples.meter(limit)
	}
	if reason == DropSpoof || reason == DropInvalid { // the packet may have no flow
		w.add("", within, logSample(string(reason)))
		return
	}
	w.add("", flowStatus.hasNone(statusRedirect), within, logSample(string(reason)))
	w.add("", isRedirected, within, logSample(string(reason)+translatedSuffix), jumpTo(chainNoteRedirect))
}

// Sample is the header of one dropped packet.
type Sample struct {
	Reason      DropReason
	Protocol    uint8
	Source      netip.Addr
	Destination netip.AddrPort // the port is zero unless the protocol is TCP or UDP

	// These are set only if NAT has changed the destination.
	translated bool
	sourcePort uint16
}

// Sampler receives the dropped packets that Config.SampleRate lets through.
type Sampler struct{ packets *listener }

// OpenSampler binds our NFLOG group. The caller must Run it.
func OpenSampler() (*Sampler, error) {
	const flushAfter = 10 // hundredths of a second for which the kernel may gather packets
	bind := request(unix.NFNL_SUBSYS_ULOG, logMessageConfig, unix.AF_UNSPEC,
		attribute(logConfigCommand, []byte{logBind}),
		attribute(logConfigMode, append(be32(sampleBytes), logCopyPacket, 0)),
		attribute(logConfigTimeout, be32(flushAfter)))
	binary.BigEndian.PutUint16(bind.body[2:], sampleGroup)
	packets, err := listen(func(s *socket) error { return s.ask(bind, nil) })
	if err != nil {
		return nil, fmt.Errorf("binding NFLOG group %d: %w", sampleGroup, err)
	}
	return &Sampler{packets}, nil
}

// Run hands each sample to visit until ctx ends.
func (s *Sampler) Run(ctx context.Context, visit func(Sample)) error {
	return s.packets.run(ctx, func(m message) {
		reason, translated := strings.CutSuffix(m.attributes().get(logPrefix).text(), translatedSuffix)
		if sample, ok := parseSample(m.attributes().get(logPayload), translated); ok && m.kind>>8 == unix.NFNL_SUBSYS_ULOG {
			sample.Reason = DropReason(reason)
			visit(sample)
		}
	}, func() {}) // losing samples does no harm
}

func parseSample(packet []byte, translated bool) (sample Sample, ok bool) {
	const v4Header, v6Header = 20, 40
	var destination netip.Addr
	switch {
	case len(packet) >= v4Header && packet[0]>>4 == 4:
		sample.Protocol, sample.Source = packet[9], netip.AddrFrom4([4]byte(packet[12:]))
		destination = netip.AddrFrom4([4]byte(packet[16:]))
		packet = packet[min(len(packet), int(packet[0]&0xf)*4):]
	case len(packet) >= v6Header && packet[0]>>4 == 6:
		sample.Protocol, sample.Source = packet[6], netip.AddrFrom16([16]byte(packet[8:]))
		destination = netip.AddrFrom16([16]byte(packet[24:]))
		packet = packet[v6Header:]
	default:
		return sample, false
	}
	var port uint16
	if (sample.Protocol == unix.IPPROTO_TCP || sample.Protocol == unix.IPPROTO_UDP) && len(packet) >= 4 {
		port = binary.BigEndian.Uint16(packet[2:])
		if translated {
			sample.translated, sample.sourcePort = true, binary.BigEndian.Uint16(packet)
		}
	}
	sample.Destination = netip.AddrPortFrom(destination, port)
	return sample, true
}
