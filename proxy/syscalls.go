package proxy

import (
	"io"
	"unsafe"

	"golang.org/x/sys/unix"
)

// The system calls in this file never sleep, as our sockets and pipes do not block, so they are made without
// telling Go's scheduler. A send carries its packet all the way to the peer or the device, which takes long enough for
// the scheduler to think that the thread is blocked. It would then wake another thread, and look again every 20 µs.

// readNow reads what has arrived, without waiting.
func readNow(fd uintptr, into []byte) (int, error) {
	n, err := transfer(unix.SYS_RECVFROM, fd, into, 0)
	if n == 0 && err == nil {
		return 0, io.EOF
	}
	return n, err
}

// sendNow sends what fits into the send buffer. MSG_EOR keeps the kernel from adding to the last
// queued segment, which it would do up to 64 KiB however full the send buffer is.
func sendNow(fd uintptr, data []byte) (int, error) {
	return transfer(unix.SYS_SENDTO, fd, data, unix.MSG_EOR|unix.MSG_NOSIGNAL)
}

// nothingToRead reports whether the peer has neither sent anything nor closed the connection.
func nothingToRead(fd uintptr) bool {
	_, err := transfer(unix.SYS_RECVFROM, fd, make([]byte, 1), unix.MSG_PEEK)
	return wouldBlock(err)
}

// sendFIN ignores errors, which the socket's reader finds.
func sendFIN(fd uintptr) { _, _, _ = unix.RawSyscall(unix.SYS_SHUTDOWN, fd, unix.SHUT_WR, 0) }

// splice moves up to limit bytes between a socket and a pipe.
func splice(from, to, limit int) (int, error) {
	n, _, errno := unix.RawSyscall6(unix.SYS_SPLICE, uintptr(from), 0, uintptr(to), 0, uintptr(limit), unix.SPLICE_F_MOVE|unix.SPLICE_F_NONBLOCK)
	return result(n, errno)
}

func transfer(call, fd uintptr, data []byte, flags uintptr) (int, error) {
	n, _, errno := unix.RawSyscall6(call, fd, uintptr(unsafe.Pointer(unsafe.SliceData(data))), uintptr(len(data)), flags, 0, 0)
	return result(n, errno)
}

func result(n uintptr, errno unix.Errno) (int, error) {
	if errno != 0 {
		return 0, errno
	}
	return int(n), nil
}
