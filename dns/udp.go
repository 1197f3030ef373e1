package dns

import (
	"context"
	"errors"
	"fmt"
	"os"
	"runtime"

	"golang.org/x/sys/unix"
)

// udpWorkers leaves half the processors to everything else, however many
// sandboxes flood.
func udpWorkers() int { return min(max(runtime.GOMAXPROCS(0)/2, 1), 4) }

// serveUDP serves its sockets in turn, one batch from each that has any. A
// goroutine for each socket would leave the order to the scheduler, which lets
// a busy one run for 10 ms before it even looks at the others.
func (s *Server) serveUDP(ctx context.Context, sockets []int) error {
	poller, err := newPoller(sockets)
	if err != nil {
		return fmt.Errorf("serving DNS over UDP: %w", err)
	}
	defer poller.Close()
	defer context.AfterFunc(ctx, func() { poller.Close() })()
	conn, err := poller.SyscallConn()
	if err != nil {
		return fmt.Errorf("serving DNS over UDP: %w", err)
	}

	b, ready := newBatch(), make([]unix.EpollEvent, len(sockets))
	var failure error
	// Read calls this again whenever the poller has news, until it returns true.
	err = conn.Read(func(epoll uintptr) bool {
		for ctx.Err() == nil {
			n, err := unix.EpollWait(int(epoll), ready, 0)
			switch {
			case errors.Is(err, unix.EINTR):
				continue
			case err != nil:
				failure = os.NewSyscallError("epoll_wait", err)
				return true
			case n == 0:
				return false
			}
			for _, event := range ready[:n] {
				if failure = s.serveBatch(ctx, int(event.Fd), b); failure != nil {
					return true
				}
			}
		}
		return true
	})
	if ctx.Err() != nil {
		return nil
	}
	return fmt.Errorf("serving DNS over UDP: %w", errors.Join(failure, err))
}

// newPoller returns an epoll instance, which Go's own poller can wait for.
func newPoller(sockets []int) (*os.File, error) {
	epoll, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return nil, os.NewSyscallError("epoll_create1", err)
	}
	err = unix.SetNonblock(epoll, true)
	for i := 0; i < len(sockets) && err == nil; i++ {
		err = unix.EpollCtl(epoll, unix.EPOLL_CTL_ADD, sockets[i], &unix.EpollEvent{Events: unix.EPOLLIN, Fd: int32(sockets[i])})
	}
	if err != nil {
		unix.Close(epoll)
		return nil, os.NewSyscallError("epoll_ctl", err)
	}
	return os.NewFile(uintptr(epoll), "dns poller"), nil
}

func (s *Server) serveBatch(ctx context.Context, fd int, b *batch) error {
	n, err := b.receive(fd)
	var l lookup
	for i := range n {
		packet := b.packet(i)
		switch {
		case !s.begin(&l, b.peers[i].addr(), packet, false):
		case l.waits():
			s.finishLater(ctx, fd, b.peers[i], l)
		default:
			b.queue(i, s.appendReply(packet[:0], &l), l.outcome)
		}
	}
	b.flush(fd, s.metrics)
	return err
}

func (s *Server) finishLater(ctx context.Context, fd int, client peer, l lookup) {
	s.handlers.Go(func() {
		s.finish(ctx, &l)
		l.release() // first, or the query that this reply sets off could find no place
		if !client.send(fd, s.appendReply(nil, &l)) {
			s.metrics.replyFailed[l.outcome].Inc()
		}
	})
}
