package main

import (
	"context"
	"errors"

	"fastlet-egress/overlay"
	"fastlet-egress/subjects/configs"
)

func (d *daemon) rulesSource() (overlay.Source, error) {
	if d.RulesConfigMaps != "" {
		return nil, errors.New(envPrefix + "RULES_CONFIGMAP is not available yet")
	}
	return overlay.NewFolder(d.RulesDir, d.ReloadInterval, d.log), nil
}

// openRules returns once there is a first revision of the operator's rules.
func (d *daemon) openRules(ctx context.Context) (*overlay.Reloader, overlay.Revision, error) {
	source, err := d.rulesSource()
	if err != nil {
		return nil, overlay.Revision{}, err
	}
	return overlay.Open(ctx, overlay.Config{Source: source, StateDir: d.StateDir, Check: checkConfigs}, d.log, d.metrics)
}

func checkConfigs(revision overlay.Revision) error {
	_, err := configs.ParseFleet(revision.Configs)
	return err
}

// applyRules puts a revision in force, with enforce for the kernel's part.
func (d *daemon) applyRules(revision overlay.Revision, enforce func() error) error {
	fleet, err := configs.ParseFleet(revision.Configs)
	if err == nil {
		err = enforce()
	}
	if err != nil {
		return err
	}
	d.configs.SetFleet(fleet)
	d.events.SetLogSkip(revision.LogSkip)
	return nil
}

func (d *daemon) reload(ctx context.Context, revision overlay.Revision) error {
	return d.applyRules(revision, func() error { return d.registry.Reload(ctx, revision.Overlay) })
}
