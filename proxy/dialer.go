package proxy

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"os"
	"slices"
	"time"

	"golang.org/x/sys/unix"
)

// dialer holds the options of outgoing sockets.
type dialer struct{ listening, speaking []socketOption }

func newDialer(mark uint32) *dialer {
	options := slices.Clone(relayOptions)
	if mark != 0 {
		options = append(options, socketOption{unix.SOL_SOCKET, unix.SO_MARK, int(mark)})
	}
	return &dialer{listening: options, speaking: append(slices.Clone(options), delayAcks)}
}

// attempt is one try to reach one address.
type attempt struct {
	to       netip.AddrPort
	deadline time.Time
	speaking bool // bytes will be written at once
}

func (a attempt) failure(cause error) error {
	return &net.OpError{Op: "dial", Net: "tcp", Addr: net.TCPAddrFromAddrPort(a.to), Err: cause}
}

var errOwnAddress = errors.New("the address belongs to the pod")

// dialElsewhere also catches an address that the pod has gained since the
// snapshot was made: the kernel reaches a local address from that same address.
func (d *dialer) dialElsewhere(ctx context.Context, a attempt) (*socket, error) {
	s, err := d.dial(ctx, a)
	if err != nil {
		return nil, err
	}
	var local netip.Addr
	_ = s.raw.Control(func(fd uintptr) { local = localAddress(fd).Addr() })
	if !local.IsValid() || local == a.to.Addr() {
		s.reset()
		return nil, a.failure(errOwnAddress)
	}
	return s, nil
}

func (d *dialer) dial(ctx context.Context, a attempt) (*socket, error) {
	fd, err := d.start(a)
	if err != nil {
		return nil, a.failure(err)
	}
	s := newSocket(fd)
	if err := s.awaitHandshake(ctx, a); err != nil {
		s.reset()
		return nil, a.failure(err)
	}
	return s, nil
}

// start sends the SYN. It binds no port first: a bound one cannot be shared
// between destinations, so a busy proxy would run out of them.
func (d *dialer) start(a attempt) (fd uintptr, err error) {
	options := d.listening
	if a.speaking {
		options = d.speaking
	}
	if fd, err = openSocket(a.to.Addr()); err != nil {
		return 0, os.NewSyscallError("socket", err)
	}
	if err = setAll(fd, options); err == nil {
		if err = connectTo(fd, a.to); err == nil || errors.Is(err, unix.EINPROGRESS) {
			return fd, nil
		}
		err = os.NewSyscallError("connect", err)
	}
	_ = unix.Close(int(fd))
	return 0, err
}

// awaitHandshake connects again and again, which tells how the first call is doing.
func (s *socket) awaitHandshake(ctx context.Context, a attempt) (err error) {
	over := func(fd uintptr) bool {
		err = connectTo(fd, a.to)
		return !errors.Is(err, unix.EALREADY)
	}
	// A peer on this machine has answered within the first call, and needs no timer.
	if _ = s.raw.Control(func(fd uintptr) { over(fd) }); errors.Is(err, unix.EALREADY) {
		_ = s.file.SetWriteDeadline(a.deadline) // fails only once closed, and so does the wait
		keep := context.AfterFunc(ctx, s.reset)
		waitErr := s.raw.Write(over)
		switch {
		case !keep():
			return ctx.Err()
		case waitErr != nil:
			return waitErr
		}
		_ = s.file.SetWriteDeadline(time.Time{})
	}
	if errors.Is(err, unix.EISCONN) {
		return nil
	}
	return os.NewSyscallError("connect", err)
}
