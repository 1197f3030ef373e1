package dns

import (
	"context"
	"errors"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// poller waits for sockets with its own epoll instance. With Go's poller, every
// datagram would wake a second thread.
type poller struct {
	epoll, stop int
	stopped     chan struct{}
	unwatch     func() bool

	events []unix.EpollEvent
	ready  []int
	paused map[int]time.Time // until when, by descriptor
}

// newPoller returns a poller whose wait ends with ctx.
func newPoller(ctx context.Context, sockets []int) (_ *poller, err error) {
	p := &poller{stopped: make(chan struct{}), events: make([]unix.EpollEvent, len(sockets)+1), paused: map[int]time.Time{}}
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
		if err := p.watch(unix.EPOLL_CTL_ADD, fd); err != nil {
			p.close()
			return nil, err
		}
	}
	return p, nil
}

func (p *poller) watch(operation, fd int) error {
	return os.NewSyscallError("epoll_ctl", unix.EpollCtl(p.epoll, operation, fd, &unix.EpollEvent{Events: unix.EPOLLIN, Fd: int32(fd)}))
}

// pause makes wait overlook a socket for a while. A pause below epoll's precision is left out.
func (p *poller) pause(fd int, length time.Duration) error {
	if length < time.Millisecond {
		return nil
	}
	p.paused[fd] = time.Now().Add(length)
	return p.watch(unix.EPOLL_CTL_DEL, fd)
}

// resume ends the pauses that are over. It returns the milliseconds until the next one ends, or -1 if none is left.
func (p *poller) resume() (timeout int, err error) {
	timeout = -1
	for fd, until := range p.paused {
		if left := time.Until(until); left > 0 {
			if milliseconds := int(left.Milliseconds()) + 1; timeout < 0 || milliseconds < timeout {
				timeout = milliseconds
			}
			continue
		}
		delete(p.paused, fd)
		if err := p.watch(unix.EPOLL_CTL_ADD, fd); err != nil {
			return 0, err
		}
	}
	return timeout, nil
}

func (p *poller) close() {
	if !p.unwatch() {
		<-p.stopped
	}
	closeAll([]int{p.epoll, p.stop})
}

// wait returns the sockets that have queries, which may be none.
func (p *poller) wait() (ready []int, err error) {
	timeout, err := p.resume()
	if err != nil {
		return nil, err
	}
	count, err := unix.EpollWait(p.epoll, p.events, timeout)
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
