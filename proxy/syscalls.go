package proxy

import (
	"errors"
	"io"
	"net/netip"
	"unsafe"

	"golang.org/x/sys/unix"
)

// None of these system calls blocks, so Go's scheduler is not told of them. One
// that sends a packet runs the receiver's side too, which takes long enough for
// the scheduler to hand the processor to another thread and take it back.

func result(n, _ uintptr, errno unix.Errno) (int, error) {
	if errno != 0 {
		return 0, errno
	}
	return int(n), nil
}

func wouldBlock(err error) bool { return errors.Is(err, unix.EAGAIN) }

func receive(fd uintptr, into []byte) (int, error) {
	n, err := result(unix.RawSyscall6(unix.SYS_RECVFROM, fd, uintptr(unsafe.Pointer(unsafe.SliceData(into))), uintptr(len(into)), 0, 0, 0))
	if n == 0 && err == nil {
		return 0, io.EOF
	}
	return n, err
}

// send holds the last of the data back if finFollows.
func send(fd uintptr, data []byte, finFollows bool) (int, error) {
	flags := uintptr(unix.MSG_NOSIGNAL)
	if finFollows {
		flags |= unix.MSG_MORE
	}
	return result(unix.RawSyscall6(unix.SYS_SENDTO, fd, uintptr(unsafe.Pointer(unsafe.SliceData(data))), uintptr(len(data)), flags, 0, 0))
}

func splice(from, to uintptr, limit int) (int, error) {
	return result(unix.RawSyscall6(unix.SYS_SPLICE, from, 0, to, 0, uintptr(limit), unix.SPLICE_F_MOVE|unix.SPLICE_F_NONBLOCK))
}

func shutDownWriting(fd uintptr) { _, _, _ = unix.RawSyscall(unix.SYS_SHUTDOWN, fd, unix.SHUT_WR, 0) }

func openSocket(to netip.Addr) (uintptr, error) {
	family := uintptr(unix.AF_INET6)
	if to.Is4() {
		family = unix.AF_INET
	}
	fd, err := result(unix.RawSyscall(unix.SYS_SOCKET, family, unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0))
	return uintptr(fd), err
}

func connectTo(fd uintptr, to netip.AddrPort) error {
	address := sockaddrOf(to)
	_, err := result(unix.RawSyscall(unix.SYS_CONNECT, fd, uintptr(unsafe.Pointer(&address)), unsafe.Sizeof(address)))
	return err
}

func acceptFrom(fd uintptr) (accepted int, from netip.AddrPort, err error) {
	var address sockaddr
	size := uint32(len(address))
	accepted, err = result(unix.RawSyscall6(unix.SYS_ACCEPT4, fd, uintptr(unsafe.Pointer(&address)), uintptr(unsafe.Pointer(&size)), unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0, 0))
	return accepted, address.addrPort(), err
}

// localAddress is invalid if the kernel does not say.
func localAddress(fd uintptr) netip.AddrPort {
	var address sockaddr
	size := uint32(len(address))
	_, _, _ = unix.RawSyscall(unix.SYS_GETSOCKNAME, fd, uintptr(unsafe.Pointer(&address)), uintptr(unsafe.Pointer(&size)))
	return address.addrPort()
}

// originalAddress is the destination that conntrack has for the socket's flow.
// The option has the same number in both families.
func originalAddress(fd uintptr, local netip.Addr) (netip.AddrPort, error) {
	level := uintptr(unix.SOL_IPV6)
	if local.Is4() {
		level = unix.SOL_IP
	}
	var address sockaddr
	size := uint32(len(address))
	_, err := result(unix.RawSyscall6(unix.SYS_GETSOCKOPT, fd, level, unix.SO_ORIGINAL_DST, uintptr(unsafe.Pointer(&address)), uintptr(unsafe.Pointer(&size)), 0))
	return address.addrPort(), err
}

func (o socketOption) set(fd uintptr) error {
	value := int32(o.value)
	_, err := result(unix.RawSyscall6(unix.SYS_SETSOCKOPT, fd, uintptr(o.level), uintptr(o.name), uintptr(unsafe.Pointer(&value)), unsafe.Sizeof(value), 0))
	return err
}
