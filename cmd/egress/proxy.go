package main

import (
	"fastlet-egress/internal/budget"
	"fastlet-egress/proxy"
)

// listenProxy runs in every mode, because an allow_out policy needs the proxy in any of them.
func (d *daemon) listenProxy() (err error) {
	d.proxy, err = proxy.Listen(proxy.Config{
		Addrs: d.redirectedTo(proxyPort), Mark: d.mark(), Sidecar: d.Profile == sidecar,
		MaxRelays: d.MaxRelays, MaxRelaysPerSubject: d.MaxRelaysPerSubject, Memory: d.memory.Account(budget.Relays),
	}, d.views, d.resolver, d.events, d.metrics, d.log)
	return err
}
