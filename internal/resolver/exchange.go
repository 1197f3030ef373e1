package resolver

import (
	"context"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/miekg/dns"
	"golang.org/x/sys/unix"

	"fastlet-egress/internal/policy"
)

const (
	// ednsSize fits the smallest IPv6 MTU, so replies need no fragments, which
	// are easier to forge than whole datagrams.
	ednsSize = 1232

	// datagramSize leaves room for servers that ignore ednsSize.
	datagramSize = 4096
)

var (
	errTimeout  = errors.New("no reply in time")
	errNoReply  = errors.New("connection closed without a reply")
	errBadReply = errors.New("the reply is cut, garbled or for another question")
)

var datagrams = sync.Pool{New: func() any { return new([datagramSize]byte) }}

// exchange gets one server's whole reply to q, whatever its rcode.
func (r *Resolver) exchange(ctx context.Context, server netip.AddrPort, q Query) (*dns.Msg, error) {
	x := attempt{dialer: r.dialer(server), server: server, query: q, edns: true}
	reply, err := x.run(ctx)
	if err == nil && reply.Rcode == dns.RcodeFormatError {
		x.edns = false
		reply, err = x.run(ctx)
	}
	var netErr net.Error
	switch {
	case errors.As(err, &netErr) && netErr.Timeout():
		return nil, errTimeout
	case errors.Is(err, io.EOF):
		return nil, errNoReply
	}
	return reply, err
}

// dialer carries the deadline for all that is sent to one server for one query.
func (r *Resolver) dialer(server netip.AddrPort) *net.Dialer {
	dialer := &net.Dialer{Deadline: time.Now().Add(r.cfg.Timeout), KeepAlive: -1}
	if r.cfg.Mark != 0 && !slices.Contains(r.cfg.Unmarked, server.Addr()) {
		dialer.Control = r.setMark
	}
	return dialer
}

func (r *Resolver) setMark(_, _ string, conn syscall.RawConn) error {
	var err error
	controlErr := conn.Control(func(fd uintptr) {
		err = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_MARK, int(r.cfg.Mark))
	})
	return errors.Join(controlErr, os.NewSyscallError("setsockopt SO_MARK", err))
}

// attempt is one message to one server, over UDP and if need be over TCP.
type attempt struct {
	dialer *net.Dialer
	server netip.AddrPort
	query  Query
	edns   bool
	id     uint16
}

func (x *attempt) run(ctx context.Context) (*dns.Msg, error) {
	var id [2]byte
	rand.Read(id[:])
	x.id = binary.BigEndian.Uint16(id[:])
	msg := dns.Msg{
		MsgHdr:   dns.MsgHdr{Id: x.id, RecursionDesired: true, CheckingDisabled: x.query.CheckingDisabled},
		Question: []dns.Question{x.query.question()},
	}
	if x.edns {
		msg.SetEdns0(ednsSize, x.query.DNSSECOK)
	}
	packet, err := msg.Pack()
	if err != nil {
		return nil, fmt.Errorf("building the query: %w", err)
	}
	reply, err := x.overUDP(ctx, packet)
	if err == nil && reply.Truncated {
		return x.overTCP(ctx, packet)
	}
	return reply, err
}

func (q Query) question() dns.Question {
	return dns.Question{Name: q.Name.FQDN(), Qtype: q.Type, Qclass: dns.ClassINET}
}

// overUDP uses a socket of its own: the kernel draws a random port for it, and
// passes on only what comes from the server.
func (x *attempt) overUDP(ctx context.Context, packet []byte) (*dns.Msg, error) {
	conn, err := x.dialer.DialUDP(ctx, "udp", netip.AddrPort{}, x.server)
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	if err := x.send(conn, packet); err != nil {
		return nil, err
	}
	buf := datagrams.Get().(*[datagramSize]byte)
	defer datagrams.Put(buf)
	for {
		n, err := conn.Read(buf[:])
		if err != nil {
			return nil, err
		}
		// Records may keep slices of the packet, and the buffer is reused.
		if reply := x.match(slices.Clone(buf[:n]), n == len(buf)); reply != nil {
			return reply, nil
		}
	}
}

func (x *attempt) overTCP(ctx context.Context, packet []byte) (*dns.Msg, error) {
	conn, err := x.dialer.DialTCP(ctx, "tcp", netip.AddrPort{}, x.server)
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	if err := x.send(conn, append(binary.BigEndian.AppendUint16(nil, uint16(len(packet))), packet...)); err != nil {
		return nil, err
	}
	var length [2]byte
	if _, err := io.ReadFull(conn, length[:]); err != nil {
		return nil, err
	}
	buf := make([]byte, binary.BigEndian.Uint16(length[:]))
	if _, err := io.ReadFull(conn, buf); err != nil {
		return nil, err
	}
	reply := x.match(buf, false)
	if reply == nil || reply.Truncated {
		return nil, errBadReply
	}
	return reply, nil
}

func (x *attempt) send(conn net.Conn, packet []byte) error {
	if err := conn.SetDeadline(x.dialer.Deadline); err != nil {
		return err
	}
	_, err := conn.Write(packet)
	return err
}

// match returns the packet as a message if it replies to this attempt, or else
// nil. A truncated reply may end in the middle of a record.
func (x *attempt) match(packet []byte, cut bool) *dns.Msg {
	if len(packet) < headerSize || binary.BigEndian.Uint16(packet) != x.id {
		return nil
	}
	reply := new(dns.Msg)
	err := reply.Unpack(packet)
	reply.Truncated = reply.Truncated || cut
	// Unpack forgives a packet that ends early, between two records.
	whole := err == nil && len(reply.Answer) == int(binary.BigEndian.Uint16(packet[answerCount:]))
	if !reply.Response || reply.Opcode != dns.OpcodeQuery || !whole && !reply.Truncated {
		return nil
	}
	switch len(reply.Question) {
	case 0: // Servers often leave the question out when they have no answer to give.
		if reply.Truncated || !isFinal(reply.Rcode) {
			return reply
		}
	case 1:
		q := reply.Question[0]
		if q.Qtype == x.query.Type && q.Qclass == dns.ClassINET && policy.NameFromDNS(q.Name) == x.query.Name {
			return reply
		}
	}
	return nil
}

// isFinal reports whether an rcode answers the question, so that no other server need be asked.
func isFinal(rcode int) bool { return rcode == dns.RcodeSuccess || rcode == dns.RcodeNameError }
