package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"time"

	"go.uber.org/zap"
	"golang.org/x/time/rate"

	"fastlet-egress/internal/authority"
	"fastlet-egress/internal/policy"
	"fastlet-egress/proxy/chain"
)

// chainParts are nil if there is no chained proxy.
type chainParts struct {
	addrs  *chain.Addresses
	client *chain.Client
}

// openChain needs the resolver and the enforcer. It runs before the first rebuild, which closes the addresses that it finds.
func (d *daemon) openChain() (err error) {
	if !d.Chain.IsSet() {
		return nil
	}
	cfg := chain.Config{Endpoint: d.Chain, Authorization: d.ChainAuthorization}
	if d.Chain.TLS {
		if cfg.Roots, err = authority.OriginRoots(d.OriginTrustDir, d.OriginExtraCA); err != nil {
			return fmt.Errorf("%sUPSTREAM_PROXY: the roots for verifying it: %w", envPrefix, err)
		}
	}
	addrs, err := chain.Resolve(context.Background(), d.Chain, d.askUpstreams, d.askPodsResolver)
	if err != nil {
		return fmt.Errorf("%sUPSTREAM_PROXY: %w", envPrefix, err)
	}
	cfg.Addrs = addrs.Current
	d.chain = chainParts{addrs, chain.NewClient(cfg)}
	// OpenSandbox's operations guide tells administrators to look for this text.
	d.log.Info("credential proxy: upstream proxy chaining enabled", zap.Stringer("proxy", d.Chain), zap.Stringers("addresses", addrs.Closed()))
	return nil
}

// followChain keeps the chained proxy's addresses closed to sandboxes as they change, until ctx ends.
func (d *daemon) followChain(ctx context.Context) {
	if d.chain.addrs == nil {
		return
	}
	sometimes := rate.Sometimes{Interval: time.Minute}
	d.chain.addrs.Run(ctx, d.closeChainAddrs, func(err error) {
		sometimes.Do(func() { d.log.Warn("the chained proxy keeps its last addresses", zap.Error(err)) })
	})
}

func (d *daemon) closeChainAddrs() error {
	if slices.Equal(d.views().Routing.ChainAddrs, d.chain.addrs.Closed()) {
		return nil
	}
	return d.enforcer.UpdateTopology()
}

func (d *daemon) askUpstreams(ctx context.Context, name policy.Name) (addrs []netip.Addr, err error) {
	for _, ipv6 := range []bool{false, true} {
		resolution, err := d.resolver.Addresses(ctx, name, ipv6)
		if err != nil && len(addrs) == 0 { // some resolvers never answer for IPv6
			return nil, err
		}
		for _, answer := range resolution.Addrs {
			addrs = append(addrs, answer.Addr)
		}
	}
	return addrs, nil
}

// askPodsResolver goes by /etc/hosts and /etc/resolv.conf, which may say otherwise than DNS_UPSTREAM.
func (d *daemon) askPodsResolver(ctx context.Context, name policy.Name) ([]netip.Addr, error) {
	dialer := &net.Dialer{}
	if d.Profile == sidecar {
		dialer.Control = d.markAndTrust
	}
	addrs, err := (&net.Resolver{PreferGo: true, Dial: dialer.DialContext}).LookupNetIP(ctx, "ip", string(name)+".")
	if failure := (*net.DNSError)(nil); errors.As(err, &failure) && failure.IsNotFound {
		return nil, nil
	}
	return addrs, err
}
