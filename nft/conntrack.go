package nft

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"

	"golang.org/x/sys/unix"

	"fastlet-egress/internal/policy"
)

// From linux/netfilter/nfnetlink_conntrack.h.
const (
	ctMessageNew, ctMessageGet, ctMessageDelete = 0, 1, 2

	ctaTupleOriginal, ctaTupleReply, ctaStatus, ctaProtoInfo = 1, 2, 3, 4
	ctaMark, ctaID, ctaZone, ctaMarkMask                     = 8, 12, 18, 21

	ctaTupleIP, ctaTupleProto, ctaTupleZone        = 1, 2, 3
	ctaSourceV4, ctaDestinationV4                  = 1, 2
	ctaSourceV6, ctaDestinationV6                  = 3, 4
	ctaProtocol, ctaSourcePort, ctaDestinationPort = 1, 2, 3
	ctaProtoInfoTCP, ctaTCPState                   = 1, 1

	tcpEstablished, tcpCloseWait, tcpTimeWait, tcpClose = 3, 5, 7, 8
)

// The replies to the edits of one datagram have to fit the receive buffer.
const (
	editsPerDatagram = 64
	repliesBuffer    = 512 << 10
)

// Flow is a conntrack entry, as the host that opened it sees it.
type Flow struct {
	ID         FlowID
	Source     netip.Addr
	To         policy.Flow
	Protocol   uint8
	Generation Generation
	Zone       Zone // with Source, it tells an address's tenants apart
	Counters

	// RedirectPort is the port that the flow was sent to instead, if it was.
	RedirectPort uint16

	// Live is true of a TCP flow that is past its handshake and can still carry data.
	Live bool

	// Unanswered is true until a packet has come back.
	Unanswered bool

	// Over is true of a TCP flow that has closed, and of any flow that has left conntrack.
	Over bool
}

// Tenancy tells the conntrack entries of one activation from those of the address's other tenants.
type Tenancy struct {
	Source netip.Addr
	Zone   Zone
}

// FlowID tells a conntrack entry from others, earlier ones with the same ports included.
type FlowID uint32

// FlowEdit is what a sweep does to a flow. The zero value leaves it alone.
type FlowEdit struct {
	End             bool
	SetGeneration   Generation
	ClearGeneration bool // so that each of its packets is judged
}

// Conntrack reads and edits the kernel's flow table, for one goroutine. It has a socket
// for each, so that it can send edits during a dump and need not keep them all.
type Conntrack struct {
	reader, editor *socket
	collector      Collector
}

// OpenConntrack connects to the kernel. The collector may be nil.
func OpenConntrack(collector Collector) (*Conntrack, error) {
	reader, err := dial()
	if err != nil {
		return nil, err
	}
	editor, err := dial()
	if err != nil {
		reader.close()
		return nil, err
	}
	editor.growBuffer(unix.SO_RCVBUFFORCE, unix.SO_RCVBUF, repliesBuffer)
	return &Conntrack{reader, editor, collector}, nil
}

// Close releases the sockets.
func (c *Conntrack) Close() {
	c.reader.close()
	c.editor.close()
}

// Sweep shows every flow to judge, and makes the edit that judge returns. The collector
// gets a flow's counters first, so a flow that is ended loses none.
func (c *Conntrack) Sweep(judge func(Flow) FlowEdit) error {
	var edits []message
	var failure error
	flush := func() {
		if len(edits) > 0 {
			failure = cmp.Or(failure, c.apply(edits))
		}
		edits = edits[:0]
	}
	err := c.reader.dump(request(unix.NFNL_SUBSYS_CTNETLINK, ctMessageGet, unix.AF_UNSPEC), func(entry message) {
		flow := parseFlow(entry.attributes())
		if c.collector != nil && c.collector.Wants(flow) {
			edits = append(edits, encodeCollect(entry))
		}
		if edit := judge(flow); edit != (FlowEdit{}) {
			edits = append(edits, encodeEdit(entry, edit))
		}
		if len(edits) >= editsPerDatagram {
			flush()
		}
	})
	if err != nil {
		return fmt.Errorf("listing conntrack entries: %w", err)
	}
	flush()
	if failure != nil {
		return fmt.Errorf("editing conntrack entries: %w", failure)
	}
	return nil
}

func parseFlow(entry attributes) Flow {
	original := entry.get(ctaTupleOriginal)
	addrs, ports := original.get(ctaTupleIP), original.get(ctaTupleProto)
	address := func(v4, v6 uint16) netip.Addr {
		addr, ok := netip.AddrFromSlice(addrs.get(v4))
		if !ok {
			addr, _ = netip.AddrFromSlice(addrs.get(v6))
		}
		return addr
	}
	flow := Flow{
		ID:         FlowID(entry.get(ctaID).number()),
		Protocol:   uint8(ports.get(ctaProtocol).number()),
		Counters:   parseCounters(entry),
		Source:     address(ctaSourceV4, ctaSourceV6),
		To:         policy.Flow{Addr: address(ctaDestinationV4, ctaDestinationV6)},
		Zone:       subjectZone(original.get(ctaTupleZone).number()),
		Unanswered: entry.get(ctaStatus).number()&statusSeenReply == 0,
		Generation: Generation(entry.get(ctaMark).number() >> generationShift),
	}
	switch flow.Protocol {
	case unix.IPPROTO_TCP:
		state := entry.get(ctaProtoInfo, ctaProtoInfoTCP, ctaTCPState).number()
		flow.To.TCP, flow.Live = true, tcpEstablished <= state && state <= tcpCloseWait
		flow.Over = state == tcpTimeWait || state == tcpClose
		fallthrough
	case unix.IPPROTO_UDP:
		flow.To.Port = uint16(ports.get(ctaDestinationPort).number())
	}
	if entry.get(ctaStatus).number()&statusRedirect != 0 {
		flow.RedirectPort = uint16(entry.get(ctaTupleReply, ctaTupleProto, ctaSourcePort).number())
	}
	return flow
}

// entryKey returns the attributes by which the kernel finds an entry again.
func entryKey(entry message) [][]byte {
	a := entry.attributes()
	key := [][]byte{attribute(ctaTupleOriginal|unix.NLA_F_NESTED, a.get(ctaTupleOriginal))}
	if zone := a.get(ctaZone); zone != nil {
		key = append(key, attribute(ctaZone, zone))
	}
	return key
}

func encodeEdit(entry message, edit FlowEdit) message {
	a, parts := entry.attributes(), entryKey(entry)
	if edit.End {
		// With the id, a newer flow that has taken the same ports is spared.
		return request(unix.NFNL_SUBSYS_CTNETLINK, ctMessageDelete, entry.family(), append(parts, attribute(ctaID, a.get(ctaID)))...)
	}
	parts = append(parts, attribute(ctaMark, be32(uint32(edit.SetGeneration)<<generationShift)), attribute(ctaMarkMask, be32(generationMask)))
	return request(unix.NFNL_SUBSYS_CTNETLINK, ctMessageNew, entry.family(), parts...)
}

// apply sends edits without asking for acknowledgements. The kernel handles them
// inside the send call, so what is there to read afterwards is all that failed,
// and the flows that were collected.
func (c *Conntrack) apply(edits []message) (failure error) {
	if _, err := c.editor.send(edits...); err != nil {
		return err
	}
	for {
		datagram, err := c.editor.receive(unix.MSG_DONTWAIT)
		if errors.Is(err, unix.EAGAIN) {
			return failure
		} else if err != nil {
			return err
		}
		for reply := range messagesIn(datagram) {
			if reply.kind != unix.NLMSG_ERROR {
				c.collector.Collect(parseFlow(reply.attributes()))
			} else if err := reply.errno(); !errors.Is(err, unix.ENOENT) && failure == nil { // a flow that has ended by itself needs no edit
				failure = err
			}
		}
	}
}
