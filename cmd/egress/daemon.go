package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"os"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"
	"golang.org/x/sync/errgroup"

	"fastlet-egress/dns"
	"fastlet-egress/internal/background"
	"fastlet-egress/internal/budget"
	"fastlet-egress/internal/cpu"
	"fastlet-egress/internal/events"
	"fastlet-egress/internal/policy"
	"fastlet-egress/internal/resolver"
	"fastlet-egress/nft"
	"fastlet-egress/overlay"
	"fastlet-egress/proxy"
	"fastlet-egress/subjects"
	"fastlet-egress/subjects/api"
	"fastlet-egress/subjects/configs"
	"fastlet-egress/subjects/devices"
	"fastlet-egress/subjects/enforce"
	"fastlet-egress/subjects/leases"
	"fastlet-egress/subjects/observe"
	"fastlet-egress/subjects/refresh"
	"fastlet-egress/subjects/state"
	"fastlet-egress/subjects/store"
)

// daemon wires the parts together. What it opens lasts as long as the process.
type daemon struct {
	*settings
	log     *zap.Logger
	metrics *prometheus.Registry
	memory  *budget.Budget
	pacer   *cpu.Pacer // nil without a CPU limit

	table     *nft.Table
	guarded   *guardedTable
	hadTable  bool
	store     *store.Store
	configs   *configs.Set
	fleet     configs.FleetParser
	events    *events.Stream
	flows     *observe.Flows
	resolver  *resolver.Resolver
	search    []policy.Name
	authority authorityParts

	leaseQuota *leases.Quota
	enforcer   *enforce.Enforcer
	views      state.Views
	refresher  *refresh.Refresher
	lookups    subjects.Lookups
	registry   *subjects.Registry
	reloader   *overlay.Reloader // set before the API opens

	chain       chainParts
	dns         *dns.Server
	proxy       *proxy.Server
	api, probes *api.Server // probes may be nil
}

// runDaemon reports whether it stopped because it was told to.
func runDaemon(ctx context.Context, s *settings) bool {
	metrics := newMetrics()
	d := &daemon{settings: s, log: openLog(s, metrics), metrics: metrics}
	defer func() { _ = d.log.Sync() }() // it waits only briefly for a reader
	err := d.open()
	if err == nil {
		err = d.runAndPushMetrics(ctx)
	}
	if err != nil && ctx.Err() == nil {
		d.log.Error("egress cannot run", zap.Error(err))
		writeTerminationMessage(err)
		return false
	}
	d.log.Info("stopped; the rules stay in place")
	return true
}

// writeTerminationMessage makes "kubectl describe pod" show why the process exited.
// The kubelet mounts the file in every container, so it is never created here.
func writeTerminationMessage(cause error) {
	const kubeletReads = 4096
	if file, err := os.OpenFile("/dev/termination-log", os.O_WRONLY|os.O_TRUNC, 0); err == nil {
		defer file.Close()
		message := "egress cannot run: " + cause.Error()
		_, _ = file.WriteString(message[:min(len(message), kubeletReads)]) // the log has it too
	}
}

func (d *daemon) open() error {
	invalid := errors.Join(d.errors...)
	if d.Profile == "" {
		return invalid
	}
	// Before anything else can fail, so that a process that never starts leaves nothing open.
	if err := errors.Join(invalid, d.installClosedTable()); err != nil {
		return err
	}
	d.log.Info("starting", zap.String("version", version), zap.String("profile", string(d.Profile)), zap.String("mode", string(d.Mode)))
	for _, warning := range d.warnings {
		d.log.Warn(warning)
	}
	d.openBudget()
	d.views = func() *state.View { return d.enforcer.View() } // nothing asks before start
	d.openPacer()
	for _, step := range []func() error{
		d.bindHTTP, d.openState, d.openInterception, d.openResolver, d.openEvents, d.openEnforcer, d.openChain, d.listenDNS, d.listenProxy, d.openRegistry,
	} {
		if err := step(); err != nil {
			return err
		}
	}
	return nil
}

// bindHTTP comes first, so that a second process stops before it touches the state of the first.
func (d *daemon) bindHTTP() (err error) {
	if d.api, err = api.Listen(d.HTTPAddr, d.memory.Account(budget.Requests), d.log); err != nil {
		return fmt.Errorf("%sHTTP_ADDR: %w", envPrefix, err)
	}
	if d.Scope == nft.ScopeSidecar && d.Token != "" {
		d.api.ExpectStrangers()
	}
	if d.MetricsAddr == "" {
		return nil
	}
	if d.probes, err = api.ListenForProbes(d.MetricsAddr, d.memory.Account(budget.Requests), d.log); err != nil {
		return fmt.Errorf("%sMETRICS_ADDR: %w", envPrefix, err)
	}
	return nil
}

func (d *daemon) openEnforcer() error {
	conntrack, err := nft.OpenConntrack(d.flows)
	if err != nil {
		return err
	}
	d.leaseQuota = leases.NewQuota(d.memory.Account(budget.Leases))
	pod := d.pod()
	pod.SearchDomains, pod.Interception.HasCA = d.search, d.authority.ca != nil
	d.guarded = newGuardedTable(d.table, d.log)
	d.enforcer = enforce.New(enforce.Config{
		Pod: pod, Scope: d.Scope, SlotInterface: d.SlotInterface, ProxyPort: proxyPort, LeaseGrace: d.LeaseGrace,
		Resolvers: d.Upstreams, HadTable: d.hadTable,
	}, enforce.Parts{
		Table: d.guarded, Conntrack: conntrack, OpenMonitor: func() (enforce.Monitor, error) { return d.table.Monitor() },
		ReadNamespace: d.readTopology, LeaseQuota: d.leaseQuota, Pacer: d.pacer, Metrics: d.metrics, Log: d.log,
	})
	d.refresher = refresh.New(d.enforcer, d.resolver, d.LeaseGrace, d.memory.Account(budget.Lookups))
	d.lookups = subjects.Lookups{Enforcer: d.enforcer, OnDeniedName: d.refresher.DenyName}
	return nil
}

func (d *daemon) openRegistry() error {
	vaults, err := d.openVaults()
	if err != nil {
		return err
	}
	d.registry = subjects.New(subjects.Config{
		PodPolicy: d.PodPolicy, WatchSlotPorts: d.Scope == nft.ScopeNode, StateDir: d.StateDir, StateInMemory: d.StateDir == "",
		LeaseGrace: d.LeaseGrace, ReplayWindow: subjects.DefaultReplayWindow,
	}, subjects.Parts{
		Enforcer: d.enforcer, Store: d.store, Vaults: vaults, Relays: d.proxy, Configs: d.configs, FindDevice: devices.Find, WatchDevices: d.watchDevices,
		Memory: d.memory.Account(budget.Policies), SubjectCost: nft.SubjectCost, LeaseQuota: d.leaseQuota,
		OnPolicy: d.refresher.DenyAllNames, OnClosing: d.flows.Closing, OnDeparture: d.events.Depart, Metrics: d.metrics, Log: d.log,
	})
	return nil
}

// redirectedTo returns every address, since the kernel redirects a packet to the
// address of the device that it came in on. The ruleset keeps all other packets out.
func (d *daemon) redirectedTo(port uint16) []netip.AddrPort {
	addrs := []netip.AddrPort{netip.AddrPortFrom(netip.IPv4Unspecified(), port)}
	if d.Profile != sidecar {
		return addrs
	}
	if probe, err := net.ListenUDP("udp6", &net.UDPAddr{IP: net.IPv6loopback}); err == nil {
		probe.Close()
		addrs = append(addrs, netip.AddrPortFrom(netip.IPv6Unspecified(), port))
	}
	return addrs
}

// run serves until ctx ends or a part fails.
func (d *daemon) run(ctx context.Context) error {
	parts, ctx := errgroup.WithContext(ctx)
	parts.Go(func() error { return d.api.Serve(ctx) })
	if d.probes != nil {
		d.probes.Open(api.Metrics(d.metrics, d.attributes(), d.enforcer.Status))
		parts.Go(func() error { return d.probes.Serve(ctx) })
	}
	parts.Go(func() error {
		d.guarded.guardNewPorts(ctx)
		return nil
	})
	parts.Go(func() error { return d.start(ctx, parts) })
	return parts.Wait()
}

// start adopts what was there, and only then runs whatever answers sandboxes or the Fastlet.
func (d *daemon) start(ctx context.Context, parts *errgroup.Group) error {
	reloader, revision, err := d.openRules(ctx)
	if err != nil {
		return err
	}
	collectEnded := d.startAccounting()
	// Configs first: a sidecar's initial policy may name one.
	if err := d.applyRules(revision, func() error { return nil }); err != nil {
		return err
	}
	if err := d.registry.Adopt(revision.Overlay); err != nil {
		return err
	}
	d.reloader = reloader
	reload := func(ctx context.Context) { reloader.Run(ctx, d.reload) }
	parts.Go(func() error {
		background.Run(ctx, d.enforcer.Run, d.registry.Run, d.refresher.Run, reload, d.events.Run, d.flows.Run, collectEnded, d.sampleDrops, d.followChain)
		return nil
	})
	parts.Go(func() error { return d.resolver.Run(ctx) })
	parts.Go(func() error { return d.dns.Serve(ctx) })
	parts.Go(func() error { return d.proxy.Serve(ctx) })
	d.api.Open(d.routes())
	return nil
}

func (d *daemon) routes() http.Handler {
	memory := d.memory.Account(budget.Requests)
	if d.Profile == sidecar {
		return api.Sidecar(api.SidecarConfig{
			Token: d.Token, Mode: string(d.Mode), NamesOnly: d.Mode == modeDNS, MaxRules: d.MaxRules,
			Intercepts: d.Intercept, SkipsVerification: d.InsecureOrigins, VaultRequiresTLS: d.VaultRequireTLS, TrustedProxies: d.VaultTrustedProxies,
		}, d.registry, d.operatorRoutes, memory)
	}
	return api.FastSandbox(api.FastSandboxParts{
		Registry: d.registry, Configs: d.configs, CAFingerprint: d.authority.fingerprint(), Operator: d.operatorRoutes, Memory: memory, Log: d.log,
	})
}
