package main

import (
	"fmt"

	"go.uber.org/zap"

	"fastlet-egress/internal/budget"
	"fastlet-egress/subjects/configs"
	"fastlet-egress/subjects/store"
)

// openState finds what earlier runs have stored.
func (d *daemon) openState() error {
	var files store.Files
	files, err := store.OpenDisk(d.StateDir, store.QuarantineFolder)
	if err != nil && d.stateDirChosen {
		return fmt.Errorf("%sPOLICY_DIR: %w", envPrefix, err)
	} else if err != nil {
		d.log.Warn("state is kept in memory only, and a restart loses it; set "+envPrefix+"POLICY_DIR to a writable folder", zap.Error(err))
		files, d.StateDir = &store.Memory{}, ""
	}
	d.store = store.New(files)
	if d.PolicyFile != "" {
		d.usePolicyFile()
	}
	d.configs, err = configs.Open(files, d.memory.Account(budget.Policies), d.log)
	return err
}

func (d *daemon) usePolicyFile() {
	d.store.KeepPolicyIn(d.PolicyFile)
	switch stored, err := store.ReadPolicyFile(d.PolicyFile); {
	case err != nil:
		d.log.Error(envPrefix+"POLICY_FILE cannot be read; starting with RULES", zap.String("file", d.PolicyFile), zap.Error(err))
	case stored != nil:
		d.PodPolicy = stored
	}
}
