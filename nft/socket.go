package nft

import (
	"encoding/binary"
	"errors"
	"fmt"
	"iter"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// socket is a long-lived netfilter netlink socket for one goroutine. The netlink
// libraries gather a whole dump before they return it, and a full conntrack
// table would not fit our memory limit; this socket streams.
type socket struct {
	fd         int
	portID     uint32
	sequence   uint32
	sendBuffer int // in bytes; no batch can be larger
	inbox      []byte
}

// inboxSize is the most that the kernel puts in one datagram of a dump.
const inboxSize = 32 << 10

func dial() (*socket, error) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.NETLINK_NETFILTER)
	if err != nil {
		return nil, os.NewSyscallError("netfilter socket", err)
	}
	err = errors.Join(
		unix.Bind(fd, &unix.SockaddrNetlink{Family: unix.AF_NETLINK}),
		unix.SetsockoptInt(fd, unix.SOL_NETLINK, unix.NETLINK_CAP_ACK, 1), // errors need not echo the request
		unix.SetsockoptTimeval(fd, unix.SOL_SOCKET, unix.SO_RCVTIMEO, &unix.Timeval{Sec: 10}))
	name, nameErr := unix.Getsockname(fd)
	if err = errors.Join(err, nameErr); err != nil {
		unix.Close(fd)
		return nil, fmt.Errorf("netfilter socket: %w", err)
	}
	s := &socket{fd: fd, portID: name.(*unix.SockaddrNetlink).Pid, inbox: make([]byte, inboxSize)}
	// A transaction is one datagram. The size is a limit, not an allocation.
	s.sendBuffer = s.growBuffer(unix.SO_SNDBUFFORCE, unix.SO_SNDBUF, 256<<20)
	return s, nil
}

// growBuffer returns the size that it got. In a user namespace the forcing
// option is refused, and the plain one is capped by net.core.[rw]mem_max.
func (s *socket) growBuffer(force, plain, size int) int {
	if unix.SetsockoptInt(s.fd, unix.SOL_SOCKET, force, size) != nil {
		_ = unix.SetsockoptInt(s.fd, unix.SOL_SOCKET, plain, size) // the default still works
	}
	got, _ := unix.GetsockoptInt(s.fd, unix.SOL_SOCKET, plain)
	return got
}

func (s *socket) close() { unix.Close(s.fd) }

// message is a netfilter message. body starts with the four bytes of nfgenmsg.
type message struct {
	kind, flags uint16
	sequence    uint32
	body        []byte
}

const familyHeaderSize = 4

func request(subsystem, command uint16, family uint8, attributes ...[]byte) message {
	return message{kind: subsystem<<8 | command, body: slices.Concat(append([][]byte{{family, 0, 0, 0}}, attributes...)...)}
}

func (m message) family() uint8 { return m.body[0] }

func (m message) attributes() attributes { return m.body[familyHeaderSize:] }

// errno reads an acknowledgement or the end of a dump.
func (m message) errno() error {
	if code := int32(binary.NativeEndian.Uint32(m.body)); code < 0 {
		return unix.Errno(-code)
	}
	return nil
}

// send writes the messages as one datagram and returns the first one's sequence number.
func (s *socket) send(messages ...message) (first uint32, err error) {
	size := 0
	for _, m := range messages {
		size += unix.NLMSG_HDRLEN + align(len(m.body))
	}
	first = s.sequence + 1
	wire := make([]byte, 0, size)
	for _, m := range messages {
		s.sequence++
		wire = binary.NativeEndian.AppendUint32(wire, uint32(unix.NLMSG_HDRLEN+len(m.body)))
		wire = binary.NativeEndian.AppendUint16(wire, m.kind)
		wire = binary.NativeEndian.AppendUint16(wire, m.flags|unix.NLM_F_REQUEST)
		wire = binary.NativeEndian.AppendUint32(wire, s.sequence)
		wire = binary.NativeEndian.AppendUint32(wire, s.portID)
		wire = append(wire, m.body...)
		wire = wire[:align(len(wire))]
	}
	err = unix.Sendto(s.fd, wire, 0, &unix.SockaddrNetlink{Family: unix.AF_NETLINK})
	if errors.Is(err, unix.EMSGSIZE) {
		err = fmt.Errorf("%d bytes do not fit the socket buffer of %d; in a user namespace, raise net.core.wmem_max: %w", size, s.sendBuffer, err)
	}
	return first, err
}

// receive returns one datagram, which is valid until the next call.
func (s *socket) receive(flags int) ([]byte, error) {
	for {
		n, _, err := unix.Recvfrom(s.fd, s.inbox, flags)
		if !errors.Is(err, unix.EINTR) {
			return s.inbox[:max(n, 0)], err
		}
	}
}

// ask sends one request and hands each reply to visit, which must not keep it.
func (s *socket) ask(m message, visit func(message)) error {
	if m.flags&unix.NLM_F_DUMP != unix.NLM_F_DUMP {
		m.flags |= unix.NLM_F_ACK
	}
	sequence, err := s.send(m)
	for err == nil {
		var datagram []byte
		datagram, err = s.receive(0)
		for reply := range messagesIn(datagram) {
			switch {
			case reply.sequence != sequence:
			case reply.kind == unix.NLMSG_ERROR || reply.kind == unix.NLMSG_DONE:
				return reply.errno()
			case visit != nil:
				visit(reply)
			}
		}
	}
	return err
}

func (s *socket) dump(m message, visit func(message)) error {
	m.flags = unix.NLM_F_DUMP
	return s.ask(m, visit)
}

func messagesIn(datagram []byte) iter.Seq[message] {
	return func(yield func(message) bool) {
		for len(datagram) >= unix.NLMSG_HDRLEN {
			size := int(binary.NativeEndian.Uint32(datagram))
			if size < unix.NLMSG_HDRLEN+familyHeaderSize || size > len(datagram) {
				return
			}
			if !yield(message{
				kind:     binary.NativeEndian.Uint16(datagram[4:]),
				sequence: binary.NativeEndian.Uint32(datagram[8:]),
				body:     datagram[unix.NLMSG_HDRLEN:size],
			}) {
				return
			}
			datagram = datagram[min(align(size), len(datagram)):]
		}
	}
}

func align(size int) int { return (size + 3) &^ 3 }

// attributes is a run of netlink attributes, or one attribute's value. Reading an
// absent attribute gives a zero value.
type attributes []byte

func attribute(kind uint16, value []byte) []byte {
	wire := make([]byte, align(unix.NLA_HDRLEN+len(value)))
	binary.NativeEndian.PutUint16(wire, uint16(unix.NLA_HDRLEN+len(value)))
	binary.NativeEndian.PutUint16(wire[2:], kind)
	copy(wire[unix.NLA_HDRLEN:], value)
	return wire
}

func textAttribute(kind uint16, text string) []byte { return attribute(kind, []byte(text+"\x00")) }

func (a attributes) each(yield func(uint16, attributes) bool) {
	for len(a) >= unix.NLA_HDRLEN {
		size := int(binary.NativeEndian.Uint16(a))
		kind := binary.NativeEndian.Uint16(a[2:]) &^ (unix.NLA_F_NESTED | unix.NLA_F_NET_BYTEORDER)
		if size < unix.NLA_HDRLEN || size > len(a) || !yield(kind, a[unix.NLA_HDRLEN:size]) {
			return
		}
		a = a[min(align(size), len(a)):]
	}
}

// get descends through nested attributes.
func (a attributes) get(path ...uint16) attributes {
	if len(path) == 0 {
		return a
	}
	for kind, value := range a.each {
		if kind == path[0] {
			return value.get(path[1:]...)
		}
	}
	return nil
}

func (a attributes) text() string { return strings.TrimRight(string(a), "\x00") }

// number reads a big-endian integer of any width.
func (a attributes) number() (n uint64) {
	for _, b := range a {
		n = n<<8 | uint64(b)
	}
	return n
}
