package dns

import (
	"net/netip"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"
)

// batchSize is how many datagrams one system call moves. It is also how many
// queries of a flooding sandbox are served before the next sandbox has its turn.
const batchSize = 32

// peer is where a datagram came from and which of our addresses it reached, in
// the kernel's form, so that both can be handed back with the reply.
type peer struct {
	name       unix.RawSockaddrInet6 // or the shorter RawSockaddrInet4
	nameLen    uint32
	control    pktinfo
	controlLen int
}

// pktinfo is the one control message that the sockets ask for.
type pktinfo struct {
	header unix.Cmsghdr
	data   [unix.SizeofInet6Pktinfo]byte // or the shorter Inet4Pktinfo
}

func (p *peer) addr() netip.Addr {
	if p.name.Family == unix.AF_INET {
		return netip.AddrFrom4((*unix.RawSockaddrInet4)(unsafe.Pointer(&p.name)).Addr)
	}
	return netip.AddrFrom16(p.name.Addr)
}

// message is struct mmsghdr. The batch calls of x/net would allocate an address
// for each datagram, and wait on one socket where we serve many.
type message struct {
	header unix.Msghdr
	length uint32
}

// describe points the message at one datagram in buf, to or from p.
func (m *message) describe(p *peer, iov *unix.Iovec, buf []byte) {
	iov.Base = &buf[0]
	iov.SetLen(len(buf))
	m.header = unix.Msghdr{
		Name: (*byte)(unsafe.Pointer(&p.name)), Namelen: p.nameLen,
		Iov: iov, Iovlen: 1,
		Control: (*byte)(unsafe.Pointer(&p.control)),
	}
	m.header.SetControllen(p.controlLen)
}

// batch holds the datagrams of one turn at one socket. Each reply is written
// over its query.
type batch struct {
	peers   [batchSize]peer
	buffers [batchSize][maxDatagram + 1]byte // the extra byte shows that a query is too long

	in, out       [batchSize]message
	inIov, outIov [batchSize]unix.Iovec
	outcomes      [batchSize]outcome // of the replies in out
	received      int
	queued        int
}

func newBatch() *batch { return &batch{received: batchSize} }

// receive reads what waits at fd, and returns the number of datagrams.
func (b *batch) receive(fd int) (int, error) {
	for i := range b.received {
		p := &b.peers[i]
		p.nameLen, p.controlLen = unix.SizeofSockaddrInet6, int(unsafe.Sizeof(p.control))
		b.in[i].describe(p, &b.inIov[i], b.buffers[i][:])
	}
	var errno unix.Errno
	b.received, errno = transfer(unix.SYS_RECVMMSG, fd, b.in[:])
	switch errno {
	case 0, unix.EAGAIN, unix.EINTR, unix.ENOMEM, unix.ENOBUFS:
	default:
		return 0, os.NewSyscallError("recvmmsg", errno)
	}
	for i := range b.received {
		p := &b.peers[i]
		p.nameLen, p.controlLen = b.in[i].header.Namelen, int(b.in[i].header.Controllen)
		if p.name.Family == unix.AF_INET {
			// Keep the local address, and leave the interface to the routing table.
			(*unix.Inet4Pktinfo)(unsafe.Pointer(&p.control.data)).Ifindex = 0
		}
	}
	return b.received, nil
}

func (b *batch) packet(i int) []byte { return b.buffers[i][:b.in[i].length] }

// queue adds the reply to datagram i to those that flush sends.
func (b *batch) queue(i int, reply []byte, o outcome) {
	b.out[b.queued].describe(&b.peers[i], &b.outIov[b.queued], reply)
	b.outcomes[b.queued] = o
	b.queued++
}

// flush sends the queued replies. A reply that cannot be sent at once is counted and
// dropped, since waiting for one sandbox would stall the others.
func (b *batch) flush(fd int, m *metrics) {
	for next := 0; next < b.queued; {
		sent, _ := transfer(unix.SYS_SENDMMSG, fd, b.out[next:b.queued])
		if sent == 0 {
			m.replyFailed[b.outcomes[next]].Inc()
		}
		next += max(sent, 1)
	}
	b.queued = 0
}

// send sends one reply outside a batch, and reports whether it left.
func (p *peer) send(fd int, reply []byte) bool {
	var single struct {
		messages [1]message
		iov      unix.Iovec
	}
	single.messages[0].describe(p, &single.iov, reply)
	sent, _ := transfer(unix.SYS_SENDMMSG, fd, single.messages[:])
	return sent == 1
}

// transfer calls recvmmsg or sendmmsg. The sockets never block, so Go's
// scheduler need not be told of the call.
func transfer(call uintptr, fd int, messages []message) (int, unix.Errno) {
	n, _, errno := unix.RawSyscall6(call, uintptr(fd), uintptr(unsafe.Pointer(&messages[0])), uintptr(len(messages)), 0, 0, 0)
	if errno != 0 {
		return 0, errno
	}
	return int(n), 0
}
