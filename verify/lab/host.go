package lab

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"strconv"
	"sync"

	"fastlet-egress/verify/isolate"
)

// Host is one network namespace: the pod, the World or a sandbox's slot.
// Its Do method runs any code in there, netlink calls and raw sockets included.
type Host struct {
	*isolate.Namespace

	lab        *Lab
	name       string
	nameserver string
	holder     func() (int, error)
}

func (l *Lab) newHost(name, nameserver string) *Host {
	l.t.Helper()
	ns, err := isolate.NewNamespace()
	l.must(err)
	l.t.Cleanup(func() { ns.Close() })
	h := &Host{Namespace: ns, lab: l, name: name, nameserver: nameserver}
	h.holder = sync.OnceValues(h.startHolder)
	// The machine's own setting is inherited, and would hide forged sources.
	h.Sysctl("net/ipv4/conf/all/rp_filter", "0")
	h.Sysctl("net/ipv4/conf/default/rp_filter", "0")
	return h
}

func (h *Host) String() string { return h.name }

// Sysctl sets a kernel parameter of this namespace, such as net/ipv4/ip_forward.
func (h *Host) Sysctl(key, value string) {
	h.lab.t.Helper()
	h.lab.must(h.sysctl(key, value))
}

func (h *Host) sysctl(key, value string) error {
	return h.Do(func() error { return os.WriteFile("/proc/sys/"+key, []byte(value), 0) })
}

// DialContext dials from this host. The address is a literal with a port.
func (h *Host) DialContext(ctx context.Context, network, address string) (net.Conn, error) {
	return h.DialWith(ctx, new(net.Dialer), network, address)
}

// DialWith is DialContext with a dialer of the caller's, say to choose the source.
func (h *Host) DialWith(ctx context.Context, dialer *net.Dialer, network, address string) (conn net.Conn, err error) {
	// A name would be resolved, and might be dialled, outside the namespace.
	if _, err := destination(address); err != nil {
		return nil, err
	}
	err = h.Do(func() error {
		conn, err = dialer.DialContext(ctx, network, address)
		return err
	})
	return conn, err
}

// Listen opens a TCP listener, such as ":5758", until the test ends.
func (h *Host) Listen(address string) (listener net.Listener) {
	h.lab.t.Helper()
	h.lab.must(h.Do(func() (err error) {
		listener, err = net.Listen("tcp", address)
		return err
	}))
	h.lab.t.Cleanup(func() { listener.Close() })
	return listener
}

// ListenUDP opens a UDP socket, such as ":0", until the test ends.
func (h *Host) ListenUDP(address string) *net.UDPConn {
	h.lab.t.Helper()
	var conn net.PacketConn
	h.lab.must(h.Do(func() (err error) {
		conn, err = net.ListenPacket("udp", address)
		return err
	}))
	h.lab.t.Cleanup(func() { conn.Close() })
	return conn.(*net.UDPConn)
}

// Serve calls handle for each connection to a TCP port, and then closes it.
// When the test ends it closes those still open and waits for their handlers.
func (h *Host) Serve(port int, handle func(net.Conn)) {
	h.lab.t.Helper()
	listener := h.Listen(":" + strconv.Itoa(port))
	ctx, cancel := context.WithCancel(context.Background())
	var wg sync.WaitGroup
	wg.Go(func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			wg.Go(func() {
				defer conn.Close()
				defer context.AfterFunc(ctx, func() { conn.Close() })()
				handle(conn)
			})
		}
	})
	h.lab.t.Cleanup(func() {
		listener.Close()
		cancel()
		wg.Wait()
	})
}

// HostPort joins an address of either family and a port.
func HostPort(address string, port int) string {
	return net.JoinHostPort(address, strconv.Itoa(port))
}

func destination(address string) (netip.AddrPort, error) {
	to, err := netip.ParseAddrPort(address)
	if err != nil {
		return to, fmt.Errorf("destination %q: %w", address, err)
	}
	if to.Addr().Unmap() == netip.AddrFrom4([4]byte{169, 254, 169, 254}) {
		return to, errors.New("the lab never sends to the metadata address: use lab.LinkLocal")
	}
	return to, nil
}
