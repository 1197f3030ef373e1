package dns

import (
	"bufio"
	"context"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"net/netip"
	"sync"
	"syscall"
	"time"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"
	"golang.org/x/time/rate"

	"fastlet-egress/internal/policy"
)

// acceptPause gives a process that is out of descriptors time to close some.
const acceptPause = 50 * time.Millisecond

// The buffers of a connection, which the kernel doubles. Left to grow, those of
// clients that do not read would take megabytes each.
const (
	tcpReceiveBuffer = 8 << 10
	tcpSendBuffer    = 16 << 10
)

// listenTCP sizes the buffers of the listener, from which each connection inherits them.
func listenTCP(addr netip.AddrPort) (*net.TCPListener, error) {
	network := "tcp6"
	if addr.Addr().Is4() {
		network = "tcp4"
	}
	config := net.ListenConfig{Control: func(_, _ string, raw syscall.RawConn) (err error) {
		controlErr := raw.Control(func(fd uintptr) {
			err = errors.Join(setReceiveBuffer(int(fd), tcpReceiveBuffer), setSendBuffer(int(fd), tcpSendBuffer))
		})
		return errors.Join(controlErr, err)
	}}
	config.SetMultipathTCP(false) // each subflow would have buffers of its own
	listener, err := config.Listen(context.Background(), network, addr.String())
	if err != nil {
		return nil, err
	}
	return listener.(*net.TCPListener), nil
}

func (s *Server) serveTCP(ctx context.Context, listener *net.TCPListener) error {
	defer context.AfterFunc(ctx, func() { listener.Close() })()
	warn := rate.Sometimes{Interval: time.Minute}
	for {
		conn, err := listener.AcceptTCP()
		switch {
		case err == nil:
			s.accept(ctx, conn)
		case ctx.Err() != nil:
			return nil
		case errors.Is(err, net.ErrClosed):
			return err
		default:
			warn.Do(func() { s.log.Warn("cannot accept DNS connections", zap.Error(err)) })
			time.Sleep(acceptPause)
		}
	}
}

func (s *Server) accept(ctx context.Context, conn *net.TCPConn) {
	peer, _ := conn.RemoteAddr().(*net.TCPAddr)
	source := peer.AddrPort().Addr().Unmap().WithZone("")
	subject, verdict := s.subjects.Ask(source, "", false)
	quota := s.connections
	if !verdict.Allowed && verdict.Reason == policy.ReasonInactive {
		quota = s.unknownSources
	}
	s.cfg.Pacer.Charge(subject.UID, tcpAcceptCost) // the wait comes before its query is read
	if !quota.take(subject.UID) {
		reset(conn)
		return
	}
	s.handlers.Go(func() {
		defer quota.release(subject.UID)
		(&tcpClient{server: s, conn: conn, source: source, uid: subject.UID}).serve(ctx)
	})
}

// reset closes a connection and leaves nothing of it in the kernel.
func reset(conn *net.TCPConn) {
	_ = conn.SetLinger(0)
	conn.Close()
}

// tcpClient is one TCP connection. Its replies leave as they become ready, in any
// order (RFC 7766).
type tcpClient struct {
	server *Server
	conn   *net.TCPConn
	source netip.Addr
	uid    string // who pays for the CPU time

	writing sync.Mutex // held while a reply is packed and written
}

func (c *tcpClient) serve(ctx context.Context) {
	defer context.AfterFunc(ctx, func() { c.conn.Close() })()
	defer c.close()

	// A client that has finished sending still gets its replies.
	var waiting sync.WaitGroup
	defer waiting.Wait()

	reader := bufio.NewReaderSize(c.conn, 1024)
	for cost := time.Duration(0); c.server.cfg.Pacer.Wait(ctx, c.uid, cost) == nil; {
		packet, err := c.read(reader)
		if err != nil {
			return
		}
		l := new(lookup)
		replies := c.server.begin(l, c.source, packet, true)
		cost = l.cost()
		switch {
		case !replies:
		case l.waits():
			waiting.Go(func() {
				defer c.server.release(l) // last, so that unread replies count against the quota
				c.server.finish(ctx, l)
				c.write(l)
			})
		default:
			c.write(l)
			c.server.release(l)
		}
	}
}

// close gives the client time to take its last replies, and resets the connection if it does
// not. After an ordinary close the kernel would keep them for minutes, outside any quota.
func (c *tcpClient) close() {
	const pollInterval = 20 * time.Millisecond
	deadline := time.Now().Add(c.server.cfg.TransferTimeout)
	for c.unsentBytes() > 0 {
		if time.Now().After(deadline) {
			reset(c.conn)
			return
		}
		time.Sleep(pollInterval)
	}
	c.conn.Close()
}

// unsentBytes is zero for a closed connection.
func (c *tcpClient) unsentBytes() (unsent int) {
	if raw, err := c.conn.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) {
			// After a reset the count stays as it was, though the data is gone.
			if _, err := unix.Getpeername(int(fd)); err == nil {
				unsent, _ = unix.IoctlGetInt(int(fd), unix.SIOCOUTQ)
			}
		})
	}
	return unsent
}

// read returns the next message. A message that is too long is cut to one
// byte over the limit, so that the parser refuses it.
func (c *tcpClient) read(reader *bufio.Reader) ([]byte, error) {
	if err := c.conn.SetReadDeadline(time.Now().Add(c.server.cfg.IdleTimeout)); err != nil {
		return nil, err
	}
	if _, err := reader.Peek(1); err != nil {
		return nil, err
	}
	if err := c.conn.SetReadDeadline(time.Now().Add(c.server.cfg.TransferTimeout)); err != nil {
		return nil, err
	}
	var prefix [2]byte
	if _, err := io.ReadFull(reader, prefix[:]); err != nil {
		return nil, err
	}
	length := int(binary.BigEndian.Uint16(prefix[:]))
	packet := make([]byte, min(length, maxDatagram+1))
	if _, err := io.ReadFull(reader, packet); err != nil {
		return nil, err
	}
	_, err := reader.Discard(length - len(packet))
	return packet, err
}

// write packs under the lock, so a connection holds one packed reply at most.
func (c *tcpClient) write(l *lookup) {
	c.writing.Lock()
	defer c.writing.Unlock()
	err := c.conn.SetWriteDeadline(time.Now().Add(c.server.cfg.TransferTimeout))
	if err == nil {
		reply := c.server.appendReply(nil, l)
		frame := net.Buffers{binary.BigEndian.AppendUint16(nil, uint16(len(reply))), reply}
		_, err = frame.WriteTo(c.conn)
	}
	if err != nil {
		c.server.metrics.replyFailed[l.outcome].Inc()
		reset(c.conn)
	}
}
