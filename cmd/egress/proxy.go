package main

import (
	"fastlet-egress/internal/budget"
	"fastlet-egress/proxy"
	"fastlet-egress/proxy/intercept"
)

// listenProxy runs in every mode, because an allow_out policy needs the proxy in any of them.
func (d *daemon) listenProxy() (err error) {
	cfg := proxy.Config{
		Addrs: d.redirectedTo(proxyPort), Mark: d.mark(), Sidecar: d.Profile == sidecar,
		MaxRelays: d.MaxRelays, MaxRelaysPerSubject: d.MaxRelaysPerSubject, Memory: d.memory.Account(budget.Relays),
		Pacer: d.pacer, Intercept: d.interceptConfig(), MaxDecrypted: d.MaxDecrypted, MaxDecryptedPerSubject: d.MaxDecryptedPerSubject,
	}
	if d.chain.client != nil {
		cfg.Chain = d.chain.client
	}
	d.proxy, err = proxy.Listen(cfg, d.views, d.resolver, d.events, d.metrics, d.log)
	return err
}

func (d *daemon) interceptConfig() intercept.Config {
	cfg := intercept.Config{Roots: d.authority.roots, Insecure: d.InsecureOrigins, RedactBodies: d.RedactBodies, MaxRequests: d.MaxDecryptedRequests}
	if minter := d.authority.minter; minter != nil {
		cfg.Leaves = minter
	}
	return cfg
}
