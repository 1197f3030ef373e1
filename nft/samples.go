package nft

import (
	"context"
	"encoding/binary"
	"fmt"
	"net/netip"

	"golang.org/x/sys/unix"
)

// From linux/netfilter/nfnetlink_log.h.
const (
	logMessageConfig                                  = 1
	logConfigCommand, logConfigMode, logConfigTimeout = 1, 2, 4
	logBind, logCopyPacket                            = 1, 2
	logPayload, logPrefix                             = 9, 10
)

// Sample is the header of one dropped packet.
type Sample struct {
	Reason      DropReason
	Protocol    uint8
	Source      netip.Addr
	Destination netip.AddrPort // the port is zero unless the protocol is TCP or UDP

	sourcePort uint16 // set for TCP only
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
		if sample, ok := parseSample(m.attributes().get(logPayload)); ok && m.kind>>8 == unix.NFNL_SUBSYS_ULOG {
			sample.Reason = DropReason(m.attributes().get(logPrefix).text())
			visit(sample)
		}
	}, func() {}) // losing samples does no harm
}

func parseSample(packet []byte) (sample Sample, ok bool) {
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
		if sample.Protocol == unix.IPPROTO_TCP {
			sample.sourcePort = binary.BigEndian.Uint16(packet)
		}
	}
	sample.Destination = netip.AddrPortFrom(destination, port)
	return sample, true
}
