package dns

import (
	"errors"
	"net/netip"
	"os"
	"sync"
	"unsafe"

	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"
)

const (
	// queuesPerWildcard is the number of sockets behind an unspecified address.
	// The last byte of the source picks the socket, so each sandbox of a /24 has a
	// kernel queue to itself and a flood overflows only that queue.
	queuesPerWildcard = 256

	// The kernel doubles these sizes, and charges about 900 bytes a query.
	// Memory is used only while datagrams wait.
	queueBuffer       = 256 << 10
	singleQueueBuffer = 2 << 20
)

// udpSockets are bare descriptors, outside Go's poller: the workers choose the
// order in which they are served.
type udpSockets struct {
	mu       sync.Mutex // guards the fields below, so that a metrics scrape uses no closed descriptor
	fds      []int
	lastDrop float64
}

func (u *udpSockets) bind(addr netip.AddrPort) (err error) {
	count := 1
	if addr.Addr().IsUnspecified() {
		count = queuesPerWildcard
	}
	var fds []int
	defer func() {
		if err != nil {
			closeAll(fds)
		}
	}()
	for range count {
		fd, err := openUDP(addr)
		if err != nil {
			return err
		}
		fds = append(fds, fd)
	}
	if count > 1 {
		if err := steerBySource(fds[0], addr.Addr().Is4()); err != nil {
			return err
		}
	}
	u.fds = append(u.fds, fds...)
	return nil
}

func openUDP(addr netip.AddrPort) (int, error) {
	family, sockaddr := unix.AF_INET6, unix.Sockaddr(&unix.SockaddrInet6{Addr: addr.Addr().As16(), Port: int(addr.Port())})
	if addr.Addr().Is4() {
		family, sockaddr = unix.AF_INET, &unix.SockaddrInet4{Addr: addr.Addr().As4(), Port: int(addr.Port())}
	}
	fd, err := unix.Socket(family, unix.SOCK_DGRAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return 0, os.NewSyscallError("socket", err)
	}
	if err = configureUDP(fd, addr.Addr()); err == nil {
		err = os.NewSyscallError("bind", unix.Bind(fd, sockaddr))
	}
	if err != nil {
		unix.Close(fd)
		return 0, err
	}
	return fd, nil
}

func configureUDP(fd int, addr netip.Addr) (err error) {
	enable := func(level, option int) {
		err = errors.Join(err, unix.SetsockoptInt(fd, level, option, 1))
	}
	size := singleQueueBuffer
	if addr.Is6() {
		enable(unix.IPPROTO_IPV6, unix.IPV6_V6ONLY)
	}
	if addr.IsUnspecified() {
		size = queueBuffer
		enable(unix.SOL_SOCKET, unix.SO_REUSEPORT)
		if addr.Is4() {
			enable(unix.IPPROTO_IP, unix.IP_PKTINFO)
		} else {
			enable(unix.IPPROTO_IPV6, unix.IPV6_RECVPKTINFO)
		}
	}
	return os.NewSyscallError("setsockopt", errors.Join(err, setReceiveBuffer(fd, size), setSendBuffer(fd, size)))
}

func setReceiveBuffer(fd, size int) error {
	return setBuffer(fd, unix.SO_RCVBUFFORCE, unix.SO_RCVBUF, size)
}

func setSendBuffer(fd, size int) error {
	return setBuffer(fd, unix.SO_SNDBUFFORCE, unix.SO_SNDBUF, size)
}

// setBuffer first tries the option that overrides the node's limits, which is refused in a user namespace.
func setBuffer(fd, forced, plain, size int) error {
	if unix.SetsockoptInt(fd, unix.SOL_SOCKET, forced, size) == nil {
		return nil
	}
	return unix.SetsockoptInt(fd, unix.SOL_SOCKET, plain, size)
}

// steerBySource makes the last byte of a datagram's source address the index
// of its socket in fd's SO_REUSEPORT group.
func steerBySource(fd int, ipv4 bool) error {
	const networkHeader = 1<<32 - 0x100000 // SKF_NET_OFF
	lastByte := uint32(23)
	if ipv4 {
		lastByte = 15
	}
	program, err := bpf.Assemble([]bpf.Instruction{bpf.LoadAbsolute{Off: networkHeader + lastByte, Size: 1}, bpf.RetA{}})
	if err != nil {
		return err
	}
	filter := make([]unix.SockFilter, len(program))
	for i, step := range program {
		filter[i] = unix.SockFilter{Code: step.Op, Jt: step.Jt, Jf: step.Jf, K: step.K}
	}
	return os.NewSyscallError("setsockopt SO_ATTACH_REUSEPORT_CBPF", unix.SetsockoptSockFprog(
		fd, unix.SOL_SOCKET, unix.SO_ATTACH_REUSEPORT_CBPF, &unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}))
}

// split divides the sockets into at most n groups.
func (u *udpSockets) split(n int) [][]int {
	groups := make([][]int, min(n, len(u.fds)))
	for i, fd := range u.fds {
		groups[i%n] = append(groups[i%n], fd)
	}
	return groups
}

// dropped is the number of datagrams that have found their queue full.
func (u *udpSockets) dropped() float64 {
	u.mu.Lock()
	defer u.mu.Unlock()
	var total float64
	for _, fd := range u.fds {
		total += float64(memoryInfo(fd)[unix.SK_MEMINFO_DROPS])
	}
	u.lastDrop = max(u.lastDrop, total)
	return u.lastDrop
}

// memoryInfo reads a socket's SO_MEMINFO. It is all zero if that fails.
func memoryInfo(fd int) (info [unix.SK_MEMINFO_VARS]uint32) {
	size := uint32(unsafe.Sizeof(info))
	_, _, _ = unix.Syscall6(unix.SYS_GETSOCKOPT, uintptr(fd), unix.SOL_SOCKET, unix.SO_MEMINFO,
		uintptr(unsafe.Pointer(&info)), uintptr(unsafe.Pointer(&size)), 0)
	return info
}

func (u *udpSockets) close() {
	u.mu.Lock()
	defer u.mu.Unlock()
	closeAll(u.fds)
	u.fds = nil
}

func closeAll(fds []int) {
	for _, fd := range fds {
		unix.Close(fd)
	}
}
