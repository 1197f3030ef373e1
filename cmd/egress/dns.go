package main

import (
	"errors"
	"fmt"

	"fastlet-egress/dns"
	"fastlet-egress/internal/budget"
	"fastlet-egress/internal/resolver"
)

func (d *daemon) openResolver() error {
	const resolvConf = "/etc/resolv.conf"
	servers, search, err := resolver.ReadResolvConf(resolvConf)
	d.search = search
	if len(d.Upstreams) == 0 {
		d.Upstreams = servers
	}
	if len(d.Upstreams) == 0 {
		return errors.Join(fmt.Errorf("%sDNS_UPSTREAM: required, as %s names no resolver", envPrefix, resolvConf), err)
	}
	d.resolver, err = resolver.New(resolver.Config{
		Servers: d.Upstreams, Timeout: d.UpstreamTimeout, ProbeName: d.ProbeName, ProbeInterval: d.ProbeInterval,
		Mark: d.mark(), Unmarked: d.ExemptResolvers, Memory: d.memory.Account(budget.Lookups), Pacer: d.pacer,
	}, d.metrics, d.log)
	return err
}

func (d *daemon) listenDNS() (err error) {
	d.dns, err = dns.Listen(dns.Config{
		Addrs: d.redirectedTo(dnsPort), IPv6: d.Profile == sidecar, Memory: d.memory.Account(budget.Lookups), Pacer: d.pacer,
	}, d.lookups, d.resolver, d.events, d.metrics, d.log)
	return err
}
