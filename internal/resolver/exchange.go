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
	"strings"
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

// The time for one server is divided into steps. The datagram is sent again after
// 1, 2, 4, ... steps, and TCP is tried beside UDP after stepsUntilTCP.
const (
	stepsInTimeout = 6
	maxStep        = time.Second
	stepsUntilTCP  = 3
)

var (
	errTimeout  = errors.New("no reply in time")
	errNoReply  = errors.New("connection closed without a reply")
	errBadReply = errors.New("the reply is cut, garbled or for another question")
)

var datagrams = sync.Pool{New: func() any { return new([datagramSize]byte) }}

// exchange gets one server's whole reply to q, whatever its rcode.
func (r *Resolver) exchange(ctx context.Context, server netip.AddrPort, q Query) (reply, error) {
	x := attempt{resolver: r, dialer: r.dialer(server), server: server, query: q, edns: true}
	got, err := x.run(ctx)
	if err == nil && got.rcode == dns.RcodeFormatError {
		x.edns = false
		got, err = x.run(ctx)
	}
	switch {
	case isTimeout(err):
		return reply{}, errTimeout
	case errors.Is(err, io.EOF):
		return reply{}, errNoReply
	}
	return got, err
}

func isTimeout(err error) bool {
	var netErr net.Error
	return errors.As(err, &netErr) && netErr.Timeout()
}

// dialer carries the deadline for all that is sent to one server for one query.
func (r *Resolver) dialer(server netip.AddrPort) *net.Dialer {
	marked := r.cfg.Mark != 0 && !slices.Contains(r.cfg.Unmarked, server.Addr())
	configure := func(network, _ string, conn syscall.RawConn) error {
		size := udpReceiveBuffer
		if strings.HasPrefix(network, "tcp") {
			size = tcpReceiveBuffer
		}
		var err error
		controlErr := conn.Control(func(fd uintptr) {
			err = os.NewSyscallError("setsockopt SO_RCVBUF", unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_RCVBUF, size))
			if err == nil && marked {
				err = os.NewSyscallError("setsockopt SO_MARK", unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_MARK, int(r.cfg.Mark)))
			}
		})
		return errors.Join(controlErr, err)
	}
	return &net.Dialer{Deadline: time.Now().Add(r.cfg.Timeout), KeepAlive: -1, Control: configure}
}

// attempt is one message to one server, over UDP and if need be over TCP.
type attempt struct {
	resolver *Resolver
	dialer   *net.Dialer
	server   netip.AddrPort
	query    Query
	edns     bool
	id       uint16
	packet   []byte
}

// run goes on listening on UDP while it tries TCP, because a slow server may take no TCP at all.
// The goroutine that it starts for TCP ends before run returns.
func (x *attempt) run(ctx context.Context) (reply, error) {
	if err := x.pack(); err != nil {
		return reply{}, fmt.Errorf("building the query: %w", err)
	}
	var tcp struct {
		sync.WaitGroup
		reply reply
		err   error
	}
	defer tcp.Wait()
	ctx, finish := context.WithCancel(ctx)
	defer finish()
	startTCP := sync.OnceFunc(func() {
		tcp.Go(func() {
			tcp.reply, tcp.err = x.overTCP(ctx)
			if tcp.err == nil {
				finish()
			}
		})
	})

	got, err := x.overUDP(ctx, startTCP)
	if err == nil && !got.truncated || errors.Is(err, ErrBusy) {
		return got, err
	}
	startTCP()
	tcp.Wait()
	if tcp.err != nil && err != nil {
		return reply{}, err // what went wrong first says more
	}
	return tcp.reply, tcp.err
}

func (x *attempt) pack() (err error) {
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
	x.packet, err = msg.Pack()
	return err
}

func (q Query) question() dns.Question {
	return dns.Question{Name: q.Name.FQDN(), Qtype: q.Type, Qclass: dns.ClassINET}
}

// overUDP uses a socket of its own: the kernel draws a random port for it, and passes on
// only what comes from the server.
func (x *attempt) overUDP(ctx context.Context, startTCP func()) (reply, error) {
	socket, err := x.resolver.sockets.connect(ctx, x.dialer, x.server)
	if err != nil {
		return reply{}, err
	}
	keepOpen := context.AfterFunc(ctx, func() { socket.Close() })
	got, err := x.sendUntilAnswered(ctx, socket.UDPConn, startTCP)
	if keepOpen() && err == nil {
		x.resolver.sockets.release(x.server, socket)
	} else {
		socket.Close()
	}
	return got, err
}

// sendUntilAnswered gives every copy of the query the same ID and port, so a late reply to the first one counts.
func (x *attempt) sendUntilAnswered(ctx context.Context, conn *net.UDPConn, startTCP func()) (reply, error) {
	stepTime := min(x.resolver.cfg.Timeout/stepsInTimeout, maxStep)
	for step := 0; time.Now().Before(x.dialer.Deadline); step++ {
		if step&(step-1) == 0 { // zero, or a power of two
			if _, err := conn.Write(x.packet); err != nil {
				return reply{}, err
			}
		}
		if step == stepsUntilTCP {
			startTCP()
		}
		got, err := x.receive(ctx, conn, min(stepTime, time.Until(x.dialer.Deadline)))
		if !isTimeout(err) {
			return got, err
		}
	}
	return reply{}, errTimeout
}

// receive waits for a datagram that replies to the query, and ignores all others.
func (x *attempt) receive(ctx context.Context, conn *net.UDPConn, wait time.Duration) (reply, error) {
	if err := conn.SetReadDeadline(time.Now().Add(wait)); err != nil {
		return reply{}, err
	}
	buf := datagrams.Get().(*[datagramSize]byte)
	defer datagrams.Put(buf)
	for {
		n, err := conn.Read(buf[:])
		if err != nil {
			return reply{}, err
		}
		got, err := x.read(ctx, buf[:n], n == len(buf))
		if !errors.Is(err, errBadReply) {
			return got, err
		}
	}
}

func (x *attempt) overTCP(ctx context.Context) (reply, error) {
	subject := subjectOf(ctx)
	if err := x.resolver.tcpQuota.Take(subject, 1); err != nil {
		return reply{}, busy(err)
	}
	defer x.resolver.tcpQuota.Release(subject, 1)
	packet, err := x.fetchOverTCP(ctx)
	if err != nil {
		return reply{}, err
	}
	got, err := x.read(ctx, packet, false)
	if got.truncated {
		return reply{}, errBadReply
	}
	return got, err
}

func (x *attempt) fetchOverTCP(ctx context.Context) ([]byte, error) {
	conn, err := x.dialer.DialTCP(ctx, "tcp", netip.AddrPort{}, x.server)
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	// Closing with a reset frees the source port at once. TIME_WAIT would hold it for a minute.
	_ = conn.SetLinger(0)
	if err := conn.SetDeadline(x.dialer.Deadline); err != nil {
		return nil, err
	}
	frame := append(binary.BigEndian.AppendUint16(nil, uint16(len(x.packet))), x.packet...)
	if _, err := conn.Write(frame); err != nil {
		return nil, err
	}
	var length [2]byte
	if _, err := io.ReadFull(conn, length[:]); err != nil {
		return nil, err
	}
	packet := make([]byte, binary.BigEndian.Uint16(length[:]))
	_, err = io.ReadFull(conn, packet)
	return packet, err
}

// read returns errBadReply unless the packet replies to this attempt. The result holds no
// part of the packet. cut says that the packet was longer than the buffer.
func (x *attempt) read(ctx context.Context, packet []byte, cut bool) (reply, error) {
	if len(packet) < headerSize || binary.BigEndian.Uint16(packet) != x.id || packet[2]&(flagResponse|opcodeMask) != flagResponse {
		return reply{}, errBadReply
	}
	truncated := cut || packet[2]&flagTruncated != 0
	offset, matches := x.matchQuestion(packet)
	// Servers often leave the question out when they have no answer to give.
	noQuestion := len(packet) == headerSize || count(packet, questionCount) == 0
	switch {
	case !matches && (!noQuestion || !truncated && isFinal(rcodeOf(packet))):
		return reply{}, errBadReply
	case truncated: // it may end in the middle of a record
		return reply{truncated: true}, nil
	}
	return x.resolver.parser.parse(ctx, x.query, packet, offset)
}

// matchQuestion reports whether a packet has our question and no other, and where its records start.
func (x *attempt) matchQuestion(packet []byte) (offset int, matches bool) {
	if count(packet, questionCount) != 1 {
		return headerSize, false
	}
	name, offset, err := dns.UnpackDomainName(packet, headerSize)
	if err != nil || offset+4 > len(packet) {
		return headerSize, false
	}
	qtype, qclass := binary.BigEndian.Uint16(packet[offset:]), binary.BigEndian.Uint16(packet[offset+2:])
	return offset + 4, qtype == x.query.Type && qclass == dns.ClassINET && policy.NameFromDNS(name) == x.query.Name
}

// isFinal reports whether an rcode answers the question, so that no other server need be asked.
func isFinal(rcode int) bool { return rcode == dns.RcodeSuccess || rcode == dns.RcodeNameError }
