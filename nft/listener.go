package nft

import (
	"context"
	"errors"
	"os"

	"golang.org/x/sys/unix"
)

// listener reads netlink notifications. It has no goroutine of its own.
type listener struct{ file *os.File }

func listen(subscribe func(*socket) error) (*listener, error) {
	s, err := dial()
	if err != nil {
		return nil, err
	}
	s.growBuffer(unix.SO_RCVBUFFORCE, unix.SO_RCVBUF, 4<<20)
	if err := errors.Join(subscribe(s), unix.SetNonblock(s.fd, true)); err != nil {
		s.close()
		return nil, err
	}
	return &listener{os.NewFile(uintptr(s.fd), "netfilter events")}, nil
}

// run hands each message to visit until ctx ends, and then closes the listener.
// It calls overflowed when the kernel has had to discard messages.
func (l *listener) run(ctx context.Context, visit func(message), overflowed func()) error {
	defer l.file.Close()
	defer context.AfterFunc(ctx, func() { l.file.Close() })()
	inbox := make([]byte, inboxSize)
	for {
		n, err := l.file.Read(inbox)
		switch {
		case ctx.Err() != nil:
			return nil
		case errors.Is(err, unix.ENOBUFS):
			overflowed()
		case err != nil:
			return err
		}
		for m := range messagesIn(inbox[:n]) {
			visit(m)
		}
	}
}
