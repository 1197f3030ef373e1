package main

import (
	"fmt"

	"github.com/spf13/cobra"

	"fastlet-egress/nft"
	"fastlet-egress/subjects/devices"
)

func cleanupCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "cleanup",
		Short: "Remove the firewall's rules from this network namespace",
		Long: `Remove the nftables tables of both profiles from this network namespace, and
the flags and entries that egress has set on bridge ports. All traffic is then
open. Stored policies stay.

Stop the daemon first: while it runs, it puts its rules back.`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			done, err := cleanUp()
			if len(done) == 0 && err == nil {
				done = []string{"there were no rules to remove"}
			}
			for _, line := range done {
				fmt.Fprintln(cmd.OutOrStdout(), line)
			}
			return err
		},
	}
}

// cleanUp returns a line for each thing that it has removed.
func cleanUp() (done []string, err error) {
	for _, scope := range []nft.Scope{nft.ScopePod, nft.ScopeSidecar} {
		table, err := nft.Open(nft.Config{Scope: scope})
		if err != nil {
			return done, err
		}
		deleted, err := table.Delete()
		table.Close()
		if err != nil {
			return done, err
		}
		for _, name := range deleted {
			done = append(done, "deleted table "+name)
		}
	}
	ports, err := devices.Unguard()
	for _, name := range ports {
		done = append(done, "unlocked bridge port "+name)
	}
	return done, err
}
