package proxy

import (
	"encoding/binary"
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

// startConnecting takes an IPv4 address. The next connect on fd tells the outcome.
func startConnecting(fd uintptr, to netip.AddrPort) {
	port := binary.BigEndian.AppendUint16(make([]byte, 0, 2), to.Port())
	address := unix.RawSockaddrInet4{Family: unix.AF_INET, Port: binary.NativeEndian.Uint16(port), Addr: to.Addr().As4()}
	_, _, _ = unix.RawSyscall(unix.SYS_CONNECT, fd, uintptr(unsafe.Pointer(&address)), unix.SizeofSockaddrInet4)
}

func (o socketOption) set(fd uintptr) error {
	value := int32(o.value)
	_, err := result(unix.RawSyscall6(unix.SYS_SETSOCKOPT, fd, uintptr(o.level), uintptr(o.name), uintptr(unsafe.Pointer(&value)), unsafe.Sizeof(value), 0))
	return err
}
