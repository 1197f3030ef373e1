package proxy

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"time"

	"fastlet-egress/internal/budget"
	"fastlet-egress/internal/policy"
)

// Chain is another proxy, through which connections on the intercepted ports leave.
type Chain interface {
	// Addrs returns the proxy's addresses. It never blocks.
	Addrs() []netip.AddrPort

	// Tunnel asks for a tunnel to target on a connection to one of those addresses. It returns
	// conn itself, or TLS over conn. It reads nothing beyond the proxy's reply.
	Tunnel(ctx context.Context, conn net.Conn, target string) (net.Conn, error)
}

// tunnelCost is the buffers of TLS to a chained proxy.
const tunnelCost = 48 * budget.KiB

var errNoChain = errors.New("the chained proxy has no address")

// tunnelFor returns false if the relay goes directly. A subject that has
// just been closed gets a tunnel without a target, which fails.
func (c *conn) tunnelFor(relay policy.Relay) (_ policy.Tunnel, chained bool) {
	subject, active := c.subject()
	switch {
	case !active:
		return policy.Tunnel{}, true
	case !subject.Rules.Pod.Interception.Chained:
		return policy.Tunnel{}, false
	}
	return subject.Rules.Tunnel(relay, c.server.subjects.LeasedNames(subject, relay.Peer))
}

// dialChained never falls back to a direct dial.
func (c *conn) dialChained(tunnel policy.Tunnel, deadline time.Time) (upstream *socket, err error) {
	var addrs []netip.AddrPort
	if chain := c.server.cfg.Chain; chain != nil && tunnel.Target != "" {
		addrs = chain.Addrs()
	}
	err = failed(c.verdict, errNoChain)
	for i, addr := range addrs {
		limit := deadline
		if i < len(addrs)-1 {
			limit = c.attemptDeadline(deadline)
		}
		if upstream, err = c.dialWithPort(c.server.chainDialer, addr, limit); err == nil {
			break
		}
	}
	if err != nil {
		return nil, err
	}
	upstream.chained = true
	ctx, cancel := context.WithDeadline(c.ctx, deadline)
	defer cancel()
	tcp := tcpOf{upstream.TCPConn, upstream}
	conn, err := c.server.cfg.Chain.Tunnel(ctx, tcp, tunnel.Target)
	if err != nil {
		upstream.reset()
		return nil, failed(c.verdict, fmt.Errorf("through the chained proxy: %w", err))
	}
	if conn == net.Conn(tcp) {
		return upstream, nil
	}
	if r := c.chargeSession(tunnelCost); r != nil {
		upstream.reset()
		return nil, r
	}
	releasePort := upstream.afterClose
	upstream.tunnel, upstream.afterClose = conn, func() {
		releasePort()
		c.server.sessions.Release(c.uid, int(tunnelCost))
	}
	return upstream, nil
}

// tcpOf is the TCP connection under a socket's tunnel.
type tcpOf struct {
	net.Conn
	socket *socket
}

func (t tcpOf) Write(p []byte) (int, error) { return t.socket.send(p) }
