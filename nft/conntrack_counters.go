package nft

import (
	"errors"
	"fmt"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"

	"fastlet-egress/internal/policy"
)

// From linux/netfilter/nfnetlink_conntrack.h.
const (
	ctMessageGetAndZero                   = 3
	ctaCountersOriginal, ctaCountersReply = 9, 10
	ctaPackets, ctaBytes                  = 1, 2
)

// Counters are the bytes of a flow's packets, headers included, since they were last collected.
type Counters struct {
	Sent, Received uint64

	// Missing is true of a flow that began before accounting was on. It never gets counters.
	Missing bool
}

func parseCounters(entry attributes) Counters {
	sent := entry.get(ctaCountersOriginal, ctaBytes)
	return Counters{Sent: sent.number(), Received: entry.get(ctaCountersReply, ctaBytes).number(), Missing: sent == nil}
}

// Collector takes the counters of flows. Collecting resets them in the kernel, so each byte is
// reported once, across restarts too, and nobody has to remember a flow's last reading.
type Collector interface {
	// Wants sees every flow of every sweep, and says whether to collect its counters.
	Wants(Flow) bool
	Collect(Flow)
}

// StartAccounting makes conntrack count the bytes of the namespace's new flows. The kernel turns
// accounting on when it checks a rule that reads those counters, so /proc/sys can stay read-only.
func StartAccounting() error {
	s, err := dial()
	if err != nil {
		return err
	}
	defer s.close()
	if err := try(s, ruleProbe(ctField(expr.CtKeyBYTES, nftables.TypeMark).load(scratch))); err != nil {
		return fmt.Errorf("turning conntrack accounting on: %w", err)
	}
	return nil
}

// encodeCollect asks for one entry and resets its counters. A dump can reset them too, but it would
// do so for other programs' flows, and it loses the counts of an entry that overflows its datagram.
func encodeCollect(entry message) message {
	return request(unix.NFNL_SUBSYS_CTNETLINK, ctMessageGetAndZero, entry.family(), entryKey(entry)...)
}

// EndedFlows receives the last counters of the flows that leave conntrack. Some leave at once,
// such as one whose ports are used again, and a sweep alone would miss them. It is for one goroutine.
type EndedFlows struct{ events *socket }

// endedFlowsBuffer holds about 4,000 events.
const endedFlowsBuffer = 2 << 20

// OpenEndedFlows subscribes. The kernel may report only the flows that begin afterwards.
func OpenEndedFlows() (*EndedFlows, error) {
	s, err := dial()
	if err != nil {
		return nil, err
	}
	s.growBuffer(unix.SO_RCVBUFFORCE, unix.SO_RCVBUF, endedFlowsBuffer)
	err = attachFilter(s, uncollectedOnly())
	if err == nil {
		err = unix.SetsockoptInt(s.fd, unix.SOL_NETLINK, unix.NETLINK_ADD_MEMBERSHIP, unix.NFNLGRP_CONNTRACK_DESTROY)
	}
	if err != nil {
		s.close()
		return nil, fmt.Errorf("subscribing to conntrack's events: %w", err)
	}
	return &EndedFlows{s}, nil
}

// Close releases the socket.
func (e *EndedFlows) Close() { e.events.close() }

// Read shows visit at most limit flows that have ended, and says whether the kernel has had to discard
// others. It never waits: a reader that waited would cost each flow a wake-up on the packet path.
func (e *EndedFlows) Read(limit int, visit func(Flow)) (count int, overflowed bool, err error) {
	for range limit {
		datagram, err := e.events.receive(unix.MSG_DONTWAIT)
		switch {
		case errors.Is(err, unix.EAGAIN):
			return count, overflowed, nil
		case errors.Is(err, unix.ENOBUFS):
			overflowed = true
		case err != nil:
			return count, overflowed, fmt.Errorf("reading conntrack's events: %w", err)
		}
		for event := range messagesIn(datagram) {
			flow := parseFlow(event.attributes())
			flow.Over = true
			visit(flow)
			count++
		}
	}
	return count, overflowed, nil
}

// uncollectedOnly is a socket filter. It keeps the buffer for the events that matter, by
// dropping those of DNS queries and of flows that have had no packet since they were collected.
func uncollectedOnly() []bpf.Instruction {
	const header, lowHalf = unix.NLA_HDRLEN, 4
	drop, keep := bpf.RetConstant{Val: 0}, bpf.RetConstant{Val: inboxSize}
	unless := func(test bpf.JumpTest, value uint32, result bpf.Instruction) []bpf.Instruction {
		return []bpf.Instruction{bpf.JumpIf{Cond: test, Val: value, SkipTrue: 1}, result}
	}
	return slices.Concat(
		loadAttribute(header, 2, ctaTupleOriginal, ctaTupleProto, ctaDestinationPort), unless(bpf.JumpNotEqual, policy.PortDNS, drop),
		loadAttribute(header+lowHalf, 4, ctaCountersOriginal, ctaPackets), unless(bpf.JumpEqual, 0, keep),
		loadAttribute(header+lowHalf, 4, ctaCountersReply, ctaPackets), unless(bpf.JumpEqual, 0, keep),
		[]bpf.Instruction{drop},
	)
}

// loadAttribute loads size bytes at an offset into a nested netlink attribute, or zero if there is no such attribute.
func loadAttribute(offset uint32, size int, path ...uint32) []bpf.Instruction {
	program := []bpf.Instruction{bpf.TAX{}, bpf.LoadIndirect{Off: offset, Size: size}}
	for i, kind := range slices.Backward(path) {
		find := bpf.ExtNetlinkAttrNested
		if i == 0 {
			find = bpf.ExtNetlinkAttr
		}
		program = slices.Insert(program, 0, []bpf.Instruction{
			bpf.LoadConstant{Dst: bpf.RegX, Val: kind},
			bpf.LoadExtension{Num: find},
			bpf.JumpIf{Cond: bpf.JumpEqual, Val: 0, SkipTrue: uint8(len(program))},
		}...)
	}
	return slices.Insert(program, 0, bpf.Instruction(bpf.LoadConstant{Dst: bpf.RegA, Val: unix.NLMSG_HDRLEN + familyHeaderSize}))
}

func attachFilter(s *socket, program []bpf.Instruction) error {
	raw, err := bpf.Assemble(program)
	if err != nil {
		return err
	}
	filter := make([]unix.SockFilter, len(raw))
	for i, instruction := range raw {
		filter[i] = unix.SockFilter{Code: instruction.Op, Jt: instruction.Jt, Jf: instruction.Jf, K: instruction.K}
	}
	return unix.SetsockoptSockFprog(s.fd, unix.SOL_SOCKET, unix.SO_ATTACH_FILTER, &unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]})
}
