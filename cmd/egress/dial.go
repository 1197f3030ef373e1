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

// dial is for the destinations that the settings name: the webhook and the API
// server. In a sidecar they and their lookups pass our own rules, whatever the
// workload's policy and the overlay say.
func (d *daemon) dial(ctx context.Context, network, address string) (net.Conn, error) {
	dialer := &net.Dialer{Timeout: dialTimeout}
	if d.Profile == sidecar {
		dialer.Control = d.markAndTrust
		dialer.Resolver = &net.Resolver{PreferGo: true, Dial: d.dialUpstream}
	}
	return dialer.DialContext(ctx, network, address)
}

// dialUpstream sends our own lookups where the workload's go. With DNS_UPSTREAM
// set, the server in resolv.conf need not exist.
func (d *daemon) dialUpstream(ctx context.Context, network, address string) (net.Conn, error) {
	if server, _ := netip.ParseAddrPort(address); !slices.Contains(d.Upstreams, server) {
		address = d.Upstreams[0].String()
	}
	return (&net.Dialer{Control: d.markAndTrust}).DialContext(ctx, network, address)
}

func (d *daemon) markAndTrust(_, address string, socket syscall.RawConn) error {
	to, err := netip.ParseAddrPort(address)
	if err != nil {
		return err
	}
	controlErr := socket.Control(func(fd uintptr) {
		err = syscall.SetsockoptInt(int(fd), syscall.SOL_SOCKET, syscall.SO_MARK, int(d.mark()))
	})
	return errors.Join(controlErr, err, d.enforcer.Trust(to))
}
