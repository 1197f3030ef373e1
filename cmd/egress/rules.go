package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"strconv"

	"fastlet-egress/internal/budget"
	"fastlet-egress/overlay"
	"fastlet-egress/overlay/kube"
)

func (d *daemon) rulesSource() (overlay.Source, error) {
	if d.RulesConfigMaps == "" {
		return overlay.NewFolder(d.RulesDir, d.ReloadInterval, d.log), nil
	}
	source, err := d.configMapSource()
	if err != nil {
		return nil, fmt.Errorf("%sRULES_CONFIGMAP: %w", envPrefix, err)
	}
	return source, nil
}

func (d *daemon) configMapSource() (*kube.Source, error) {
	names, err := kube.ParseNames(d.RulesConfigMaps)
	if err != nil {
		return nil, err
	}
	host, port := os.Getenv("KUBERNETES_SERVICE_HOST"), os.Getenv("KUBERNETES_SERVICE_PORT")
	if number, err := strconv.ParseUint(port, 10, 16); host == "" || err != nil || number == 0 {
		return nil, errors.New("KUBERNETES_SERVICE_HOST and KUBERNETES_SERVICE_PORT must name the API server, as they do in a pod")
	}
	pod, _ := os.Hostname() // it only signs Events
	return kube.New(kube.Config{
		ConfigMaps: names, Server: net.JoinHostPort(host, port), TokenDir: d.KubeTokenDir, Dial: d.dial, Instance: pod,
		Memory: d.memory.Account(budget.Rules),
	}, d.log, d.metrics)
}

// openRules returns once there is a first revision of the operator's rules. It
// waits for the API server, since a crash loop would outlast the outage.
func (d *daemon) openRules(ctx context.Context) (*overlay.Reloader, overlay.Revision, error) {
	source, err := d.rulesSource()
	if err != nil {
		return nil, overlay.Revision{}, err
	}
	kernelDenies, err := d.table.HoldsDenials()
	if err != nil {
		return nil, overlay.Revision{}, err
	}
	config := overlay.Config{
		Source: source, StateDir: d.StateDir, Check: d.checkConfigs, Wait: d.RulesConfigMaps != "",
		Memory: d.memory.Account(budget.Rules), InKernel: d.hadTable, KernelDenies: kernelDenies,
		Pause: func(ctx context.Context) { _ = d.pacer.Yield(ctx) }, // the reloader notices the end of ctx by itself
	}
	return overlay.Open(ctx, config, d.log, d.metrics)
}

func (d *daemon) checkConfigs(revision overlay.Revision) error {
	_, err := d.fleet.Parse(revision.Configs)
	return err
}

// applyRules puts a revision in force, with enforce for the kernel's part.
func (d *daemon) applyRules(revision overlay.Revision, enforce func() error) error {
	fleet, err := d.fleet.Parse(revision.Configs)
	if err == nil {
		err = enforce()
	}
	if err != nil {
		return err
	}
	d.configs.SetFleet(fleet)
	d.events.SetLogSkip(revision.LogSkip)
	d.events.SetFlowLog(revision.FlowLog)
	return nil
}

func (d *daemon) reload(ctx context.Context, revision overlay.Revision) error {
	return d.applyRules(revision, func() error { return d.registry.Reload(ctx, revision.Overlay) })
}
