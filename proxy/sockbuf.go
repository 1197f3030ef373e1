package proxy

import (
	"errors"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"fastlet-egress/internal/budget"
)

// maxSegment keeps several segments within a small buffer. With the MSS of loopback or
// of jumbo frames, a sender would wait for a window that such a buffer never offers.
const maxSegment = 4096

// prepareHandshake makes the first window of a socket, or of a listener's sockets, fit a
// small receive buffer. Call startSmall once the connection is established.
//
// A buffer size that is locked during the handshake also fixes the window scale, so the window
// could never pass 64 KiB. The size is therefore set and then unlocked. Linux before 5.15 cannot
// unlock it. There the first window is the default one, and what overflows the buffer is sent again.
func prepareHandshake(fd int) error {
	if err := setOption(fd, unix.SOL_TCP, unix.TCP_MAXSEG, maxSegment); err != nil {
		return err
	}
	unlock := func() error { return setOption(fd, unix.SOL_SOCKET, unix.SO_BUF_LOCK, 0) }
	if err := unlock(); errors.Is(err, unix.ENOPROTOOPT) {
		return nil
	}
	if err := setBuffer(fd, unix.SO_RCVBUF, unix.SO_RCVBUFFORCE, smallBuffer); err != nil {
		return err
	}
	return unlock()
}

// startSmall fixes both buffers of a new socket, which ends the kernel's auto-tuning.
func (s *socket) startSmall() error {
	if err := s.setReceiveBuffer(smallBuffer); err != nil {
		return err
	}
	return s.setSendBuffer(smallBuffer)
}

// setReceiveBuffer also moves the window clamp, which does not follow a fixed buffer by itself.
func (s *socket) setReceiveBuffer(size budget.Bytes) error {
	return control(s.raw, func(fd int) error {
		if err := setBuffer(fd, unix.SO_RCVBUF, unix.SO_RCVBUFFORCE, size); err != nil {
			return err
		}
		return setOption(fd, unix.SOL_TCP, unix.TCP_WINDOW_CLAMP, int(size))
	})
}

// setSendBuffer leaves room for one chunk, as the kernel accepts a write while any of the buffer is free.
func (s *socket) setSendBuffer(size budget.Bytes) error {
	return control(s.raw, func(fd int) error { return setBuffer(fd, unix.SO_SNDBUF, unix.SO_SNDBUFFORCE, size-chunkSize) })
}

// setBuffer asks for half the size, because the kernel doubles it. The plain option is capped
// by net.core.rmem_max or wmem_max. The forcing one is not, but fails in a user namespace.
func setBuffer(fd, plain, forcing int, size budget.Bytes) error {
	if size > smallBuffer && setOption(fd, unix.SOL_SOCKET, forcing, int(size/2)) == nil {
		return nil
	}
	return setOption(fd, unix.SOL_SOCKET, plain, int(size/2))
}

func setOption(fd, level, option, value int) error {
	return os.NewSyscallError("setsockopt", unix.SetsockoptInt(fd, level, option, value))
}

// receiveQueueEmpty also sees segments that arrived out of order. The first field of SO_MEMINFO is their memory too.
func (s *socket) receiveQueueEmpty() bool {
	return s.query(func(fd int) (int, error) { return unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_MEMINFO) }) == 0
}

// sendQueueEmpty reports whether the peer has acknowledged all that was written.
func (s *socket) sendQueueEmpty() bool {
	return s.query(func(fd int) (int, error) { return unix.IoctlGetInt(fd, unix.SIOCOUTQ) }) == 0
}

// roundTrip is the kernel's estimate of the round-trip time.
func (s *socket) roundTrip() time.Duration {
	return time.Microsecond * time.Duration(s.query(func(fd int) (int, error) {
		info, err := unix.GetsockoptTCPInfo(fd, unix.SOL_TCP, unix.TCP_INFO)
		if err != nil {
			return 0, err
		}
		return int(info.Rtt), nil
	}))
}
