package main

import (
	"bufio"
	"fmt"

	"github.com/spf13/cobra"
	"go4.org/netipx"

	"fastlet-egress/nft"
)

func listSetCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "list-set NAME",
		Short: "Print one of the firewall's IPv4 sets, as the kernel holds it",
		Long: `Print an IPv4 set of the table inet ` + nft.TableName + `, one address or range
a line. It reads the kernel, so it needs NET_ADMIN and no running daemon.

Use it in place of "nft list set" inside a container with a memory limit: nft
needs over 500 bytes for each set element, which can get the daemon killed.
"nft --terse list ruleset" shows the sets' names without loading their elements.`,
		Args: cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			out := bufio.NewWriter(cmd.OutOrStdout())
			err := nft.ListSet(args[0], func(addresses netipx.IPRange) {
				if addresses.From() == addresses.To() {
					fmt.Fprintln(out, addresses.From())
				} else {
					fmt.Fprintln(out, addresses)
				}
			})
			if err != nil {
				return err
			}
			return out.Flush()
		},
	}
}
