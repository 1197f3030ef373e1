package proxy

import (
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"fastlet-egress/internal/budget"
)

// maxSegment keeps several segments within a small buffer. With the MSS of loopback or
// of jumbo frames, a sender would wait for a window that such a buffer never offers.
const maxSegment = 4096

// A receive buffer whose size is locked during the handshake gives a small first window. But it also
// fixes the window scale, so that the window can never pass 64 KiB. Since Linux 5.15 the size can be
// set and then unlocked, which gives both a small first window and room to grow.

// canUnlockBuffers asks the kernel once.
var canUnlockBuffers = sync.OnceValue(func() bool {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return false
	}
	defer unix.Close(fd)
	return unlockBuffers(fd) == nil
})

func unlockBuffers(fd int) error { return setOption(fd, unix.SOL_SOCKET, unix.SO_BUF_LOCK, 0) }

// prepareListener sets what accepted sockets inherit, which saves each of them the system calls.
// It leaves the receive buffer locked on older kernels. That suits a listener, whose clients are near.
func prepareListener(fd int) error {
	if err := setKeepAlive(fd); err != nil {
		return err
	}
	// Nothing is congested between us and a sandbox. If the node's default is BBR, it would
	// pace that traffic with a timer for each few packets. Reno is in every kernel, and always allowed.
	_ = unix.SetsockoptString(fd, unix.SOL_TCP, unix.TCP_CONGESTION, "reno") // the default is only slower
	return prepareHandshake(fd, true)
}

// prepareDial leaves the default receive buffer on older kernels, as a server may be far
// away. The download then starts one step larger than usual, if the quota allows.
func prepareDial(fd int) error { return prepareHandshake(fd, canUnlockBuffers()) }

func prepareHandshake(fd int, smallFirstWindow bool) error {
	if err := setOption(fd, unix.SOL_TCP, unix.TCP_MAXSEG, maxSegment); err != nil {
		return err
	}
	if smallFirstWindow {
		if err := setBuffer(fd, unix.SO_RCVBUF, unix.SO_RCVBUFFORCE, smallBuffer); err != nil {
			return err
		}
	}
	if canUnlockBuffers() {
		if err := unlockBuffers(fd); err != nil {
			return err
		}
	}
	return sizeSendBuffer(fd, smallBuffer)
}

// startSmall fixes the receive buffer of a socket that has just connected, which ends the kernel's auto-tuning.
func (s *socket) startSmall() error {
	if s.largeFirstWindow {
		return s.setReceiveBuffer(smallBuffer)
	}
	return control(s.raw, func(fd int) error { return setBuffer(fd, unix.SO_RCVBUF, unix.SO_RCVBUFFORCE, smallBuffer) })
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

func (s *socket) setSendBuffer(size budget.Bytes) error {
	s.largeWrites.Store(size >= splicingFrom)
	return control(s.raw, func(fd int) error { return sizeSendBuffer(fd, size) })
}

// sizeSendBuffer leaves room for one chunk, as the kernel accepts a write while any of the buffer is free.
func sizeSendBuffer(fd int, size budget.Bytes) error {
	return setBuffer(fd, unix.SO_SNDBUF, unix.SO_SNDBUFFORCE, size-chunkSize)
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
