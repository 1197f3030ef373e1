package main

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"fastlet-egress/nft"
	"fastlet-egress/subjects/devices"
)

// probeKernel returns the configuration of the table without the features that the kernel lacks.
// If a required part of the kernel is missing, it returns an error as well.
func (s *settings) probeKernel() (nft.Config, error) {
	cfg := s.kernel()
	missing, err := nft.Probe(s.DisabledFeatures...)
	cfg.Without = slices.Concat(s.DisabledFeatures, missing)
	return cfg, err
}

func (s *settings) checkRequiredFeatures(cfg nft.Config) error {
	var errs []error
	for _, feature := range s.RequiredFeatures {
		if !cfg.Has(feature) {
			errs = append(errs, fmt.Errorf("%sREQUIRE_KERNEL_FEATURES: %s is missing or disabled; it needs %s", envPrefix, feature, feature.Needs()))
		}
	}
	return errors.Join(errs...)
}

// installClosedTable closes the namespace as far as the kernel allows, even if it then returns an error.
func (d *daemon) installClosedTable() error {
	cfg, err := d.probeKernel()
	if guard := guardFor(cfg); guard != nil {
		if err := guard.Refresh(); err != nil {
			logGuardFailure(d.log, err)
		}
	}
	if err != nil {
		return errors.Join(err, closeBare(cfg, err))
	}
	if err := d.openTable(cfg); err != nil {
		return err
	}
	d.reportFeatures()
	return d.checkRequiredFeatures(cfg)
}

// closeBare does not try without NET_ADMIN, which would only repeat the error.
func closeBare(cfg nft.Config, cause error) error {
	if errors.Is(cause, unix.EPERM) {
		return nil
	}
	hadRules, err := nft.CloseBare(cfg)
	if hadRules || cfg.Scope != nft.ScopeNode {
		return err
	}
	// A bare chain would close all of a node's bridges, so port flags keep the slots apart.
	return errors.Join(err, devices.NewGuard(cfg.SlotInterface).Refresh())
}

func (d *daemon) openTable(cfg nft.Config) (err error) {
	if d.table, err = nft.Open(cfg); err != nil {
		return errors.Join(err, closeBare(cfg, err))
	}
	if d.hadTable, err = d.table.EnsureClosed(); err != nil || d.hadTable {
		return err
	}
	// The closed table may stay for long, and has to let the kubelet's probes and inbound connections in.
	found, err := d.readTopology(d.SlotInterface)
	if err != nil {
		return err
	}
	return d.table.Commit(nft.Change{Topology: &nft.Topology{Routing: found.Routing}})
}

func (d *daemon) reportFeatures() {
	gauge := promauto.With(d.metrics).NewGaugeVec(prometheus.GaugeOpts{
		Name: "egress_kernel_feature", Help: "1 if the ruleset may use an optional kernel feature, 0 if it is missing or disabled.",
	}, []string{"feature"})
	for _, feature := range nft.Features() {
		available := gauge.WithLabelValues(string(feature))
		if d.table.Has(feature) {
			available.Set(1)
		} else if loss := feature.Loss(d.Scope); loss != "" {
			d.log.Warn("doing without the kernel feature "+string(feature)+": "+loss, zap.String("needs", feature.Needs()))
		}
	}
}

// readTopology adds to devices.ReadTopology the routing that this scope's rules use, and no
// more, because each change of it costs a transaction.
func (d *daemon) readTopology(slotInterface string) (devices.Topology, error) {
	found, err := devices.ReadTopology(slotInterface)
	switch {
	case err != nil:
	case d.Scope == nft.ScopePod:
		found.Routing, err = devices.ReadUplinks()
	case d.Scope == nft.ScopeSidecar:
		found.Routing, err = devices.ReadNested(d.PodInterfaces)
	}
	if !d.table.Has(nft.FeatureFIB) {
		found.Routing.Addrs = slices.SortedFunc(slices.Values(found.Addrs), netip.Addr.Compare)
	}
	if d.chain.addrs != nil {
		found.Routing.ChainAddrs = d.chain.addrs.Closed()
	}
	return found, err
}

// watchDevices reports every change in a sidecar, where any device or route may be a nested container's.
func (d *daemon) watchDevices(ctx context.Context, changed func(devices.Change)) {
	if d.Scope == nft.ScopeSidecar {
		devices.WatchAll(ctx, changed)
	} else {
		devices.Watch(ctx, changed)
	}
}
