package main

import (
	"fmt"
	"os"

	"go.uber.org/zap"

	"fastlet-egress/internal/budget"
	"fastlet-egress/internal/credentials"
	"fastlet-egress/internal/policy"
	"fastlet-egress/subjects"
	"fastlet-egress/subjects/store"
	"fastlet-egress/subjects/vault"
)

func (d *daemon) openVaults() (subjects.VaultConfig, error) {
	var files store.Files = &store.Memory{}
	if d.VaultDir != "" {
		var err error
		if files, err = store.OpenDisk(d.VaultDir); err != nil {
			return subjects.VaultConfig{}, fmt.Errorf("%sVAULT_DIR: %w", envPrefix, err)
		}
		if err := os.Chmod(d.VaultDir, 0o700); err != nil { // the kubelet opens an emptyDir to everybody
			d.log.Warn("others can list the vaults' folder, though they cannot read its files", zap.Error(err))
		}
	}
	exchanger, err := d.openExchanger()
	return subjects.VaultConfig{
		Store: vault.NewStore(files), Dir: d.VaultDir, CheckCA: d.authority.check,
		Options: credentials.Options{RequireScopedMatch: d.RequireScopedMatch, SubjectName: d.SandboxID, Exchanger: exchanger},
	}, err
}

func (d *daemon) openExchanger() (*credentials.Exchanger, error) {
	cfg := d.Exchange
	cfg.Pod = func() *policy.Pod { return d.views().Pod }
	cfg.OwnPorts = []uint16{dnsPort, proxyPort, d.api.Port()}
	if d.probes != nil {
		cfg.OwnPorts = append(cfg.OwnPorts, d.probes.Port())
	}
	// A vault's author names the endpoint, so unlike the webhook it gets no way round the operator's rules.
	cfg.Dialer = d.dialer(d.markSocket)
	cfg.SoleSubject = d.Profile == sidecar
	cfg.Memory = d.memory.Account(budget.Relays)
	return credentials.NewExchanger(cfg, d.metrics, d.log)
}
