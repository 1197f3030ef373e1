package main

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"slices"
	"syscall"
	"time"
)

const dialTimeout = 10 * time.Second

// dial is for the destinations that the settings name: the webhook, the OTLP
// collector and the API server. In a sidecar they and their lookups pass our own rules,
// whatever the workload's policy and the overlay say.
func (d *daemon) dial(ctx context.Context, network, address string) (net.Conn, error) {
	dialer := d.dialer(d.markAndTrust)
	return dialer.DialContext(ctx, network, address)
}

// dialer returns a dialer that, in a sidecar, prepares its sockets with control.
func (d *daemon) dialer(control func(network, address string, socket syscall.RawConn) error) net.Dialer {
	if d.Profile != sidecar {
		return net.Dialer{Timeout: dialTimeout}
	}
	return net.Dialer{Timeout: dialTimeout, Control: control, Resolver: &net.Resolver{PreferGo: true, Dial: d.dialUpstream}}
}

// dialUpstream sends our own lookups where the workload's go. With DNS_UPSTREAM
// set, the server in resolv.conf need not exist.
func (d *daemon) dialUpstream(ctx context.Context, network, address string) (net.Conn, error) {
	if server, _ := netip.ParseAddrPort(address); !slices.Contains(d.Upstreams, server) {
		address = d.Upstreams[0].String()
	}
	return (&net.Dialer{Control: d.markAndTrust}).DialContext(ctx, network, address)
}

// markSocket exempts a socket from the workload's policy. The operator's rules still hold for it.
func (d *daemon) markSocket(_, _ string, socket syscall.RawConn) (err error) {
	closed := socket.Control(func(fd uintptr) {
		err = syscall.SetsockoptInt(int(fd), syscall.SOL_SOCKET, syscall.SO_MARK, int(d.mark()))
	})
	return errors.Join(closed, err)
}

func (d *daemon) markAndTrust(network, address string, socket syscall.RawConn) error {
	to, err := netip.ParseAddrPort(address)
	if err != nil {
		return err
	}
	if err := d.markSocket(network, address, socket); err != nil {
		return err
	}
	return d.enforcer.Trust(to)
}
