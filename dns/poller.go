package dns

import (
	"context"
	"errors"
	"os"
	"runtime"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Waking a thread costs as much as answering a query, and the sender pays half.
// So when queries come thick and fast, the poller naps and lets them gather, as a
// network card does with its interrupts.
const (
	napTime = 100 * time.Microsecond

	// worthANap is how many queries a round must have had. A client that waits for
	// each answer never gets there, and is never slowed down.
	worthANap = 3

	// lingerMilliseconds is how long a busy poller waits without giving up its
	// processor, which sets Go's scheduler off. A signal from that ends the wait.
	lingerMilliseconds = 1
)

// poller waits for sockets outside Go's own poller, whose thread every datagram would wake too.
type poller struct {
	epoll, stop int
	stopped     chan struct{}
	unwatch     func() bool

	events []unix.EpollEvent
	ready  []int
}

// newPoller returns one whose wait ends with ctx.
func newPoller(ctx context.Context, sockets []int) (_ *poller, err error) {
	p := &poller{stopped: make(chan struct{}), events: make([]unix.EpollEvent, len(sockets)+1)}
	if p.epoll, err = unix.EpollCreate1(unix.EPOLL_CLOEXEC); err != nil {
		return nil, os.NewSyscallError("epoll_create1", err)
	}
	if p.stop, err = unix.Eventfd(0, unix.EFD_CLOEXEC); err != nil {
		unix.Close(p.epoll)
		return nil, os.NewSyscallError("eventfd", err)
	}
	p.unwatch = context.AfterFunc(ctx, func() {
		defer close(p.stopped)
		_, _ = unix.Write(p.stop, []byte{1, 0, 0, 0, 0, 0, 0, 1}) // the first write to a counter cannot fail
	})
	for _, fd := range append([]int{p.stop}, sockets...) {
		if err := unix.EpollCtl(p.epoll, unix.EPOLL_CTL_ADD, fd, &unix.EpollEvent{Events: unix.EPOLLIN, Fd: int32(fd)}); err != nil {
			p.close()
			return nil, os.NewSyscallError("epoll_ctl", err)
		}
	}
	return p, nil
}

func (p *poller) close() {
	if !p.unwatch() {
		<-p.stopped
	}
	closeAll([]int{p.epoll, p.stop})
}

// wait returns the sockets that have queries, which may be none. It is told how
// many the last round answered, and whether it left work for other goroutines.
func (p *poller) wait(answered int, deferred bool) (ready []int, err error) {
	var count int
	switch {
	case deferred || answered == 0 || runtime.GOMAXPROCS(0) == 1:
		count, err = unix.EpollWait(p.epoll, p.events, -1)
	default:
		if answered >= worthANap && answered < batchSize {
			nap := unix.NsecToTimespec(int64(napTime))
			_, _, _ = unix.RawSyscall(unix.SYS_NANOSLEEP, uintptr(unsafe.Pointer(&nap)), 0, 0) // a short one is as good
		}
		n, _, errno := unix.RawSyscall6(unix.SYS_EPOLL_PWAIT, uintptr(p.epoll), uintptr(unsafe.Pointer(&p.events[0])), uintptr(len(p.events)), lingerMilliseconds, 0, 0)
		if count = int(n); errno != 0 {
			err = errno
		}
	}
	if errors.Is(err, unix.EINTR) {
		return nil, nil
	} else if err != nil {
		return nil, os.NewSyscallError("epoll_wait", err)
	}
	p.ready = p.ready[:0]
	for _, event := range p.events[:count] {
		if int(event.Fd) != p.stop {
			p.ready = append(p.ready, int(event.Fd))
		}
	}
	return p.ready, nil
}
