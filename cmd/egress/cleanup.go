package main

import (
	"fmt"

	"github.com/spf13/cobra"

	"fastlet-egress/nft"
)

func cleanupCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "cleanup",
		Short: "Remove the firewall's rules from this network namespace",
		Long: `Remove the nftables tables of both profiles from this network namespace.
All traffic is then open. Stored policies stay.

Stop the daemon first: while it runs, it puts its rules back.`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			found := false
			for _, scope := range []nft.Scope{nft.ScopePod, nft.ScopeSidecar} {
				table, err := nft.Open(nft.Config{Scope: scope})
				if err != nil {
					return err
				}
				deleted, err := table.Delete()
				table.Close()
				if err != nil {
					return err
				}
				for _, name := range deleted {
					found = true
					fmt.Fprintln(cmd.OutOrStdout(), "deleted table", name)
				}
			}
			if !found {
				fmt.Fprintln(cmd.OutOrStdout(), "there were no rules to remove")
			}
			return nil
		},
	}
}
