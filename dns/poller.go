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

// Waking a thread costs as much as answering a query, and the sender pays half of
// that. So under load the poller sleeps briefly and lets queries gather, as a
// network card coalesces its interrupts.
const (
	sleepTime = 100 * time.Microsecond

	// minQueriesToSleep is how many queries the last round must have had. A client that
	// waits for each answer never reaches that number, so it is never slowed down.
	minQueriesToSleep = 3

	// busyWaitMilliseconds is how long a busy poller waits in a raw system call, which keeps
	// its processor. An ordinary call would wake Go's scheduler. A preemption signal ends the wait.
	busyWaitMilliseconds = 1
)

// poller waits for sockets with its own epoll instance. With Go's poller, every
// datagram would wake a second thread.
type poller struct {
	epoll, stop int
	stopped     chan struct{}
	unwatch     func() bool

	events []unix.EpollEvent
	ready  []int
}

// newPoller returns a poller whose wait ends with ctx.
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

// wait returns the sockets that have queries, which may be none. answered is how many
// queries the last round answered, and deferred whether it left work for other goroutines.
func (p *poller) wait(answered int, deferred bool) (ready []int, err error) {
	var count int
	switch {
	case deferred || answered == 0 || runtime.GOMAXPROCS(0) == 1:
		count, err = unix.EpollWait(p.epoll, p.events, -1)
	default:
		if answered >= minQueriesToSleep && answered < batchSize {
			sleep := unix.NsecToTimespec(int64(sleepTime))
			_, _, _ = unix.RawSyscall(unix.SYS_NANOSLEEP, uintptr(unsafe.Pointer(&sleep)), 0, 0) // an interrupted sleep does no harm
		}
		n, _, errno := unix.RawSyscall6(unix.SYS_EPOLL_PWAIT, uintptr(p.epoll), uintptr(unsafe.Pointer(&p.events[0])), uintptr(len(p.events)), busyWaitMilliseconds, 0, 0)
		count = int(n)
		if errno != 0 {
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
