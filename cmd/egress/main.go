// Command egress decides where the sandboxes of a pod may connect. With no
// command it is the daemon; the commands are for the people who operate it.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"runtime"
	"syscall"

	"github.com/spf13/cobra"

	"fastlet-egress/cmd/egress/commands"
)

// version is set by the Makefile.
var version = "dev"

const exitUsage = 2

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM, os.Interrupt)
	context.AfterFunc(ctx, stop) // a second signal ends the process at once
	err := rootCommand().ExecuteContext(ctx)
	if exit := (commands.ExitError{}); errors.As(err, &exit) {
		os.Exit(exit.Code)
	} else if err != nil {
		fmt.Fprintln(os.Stderr, "egress:", commands.Printable(err.Error()))
		os.Exit(exitUsage)
	}
}

func rootCommand() *cobra.Command {
	root := &cobra.Command{
		Use:   "egress",
		Short: "An egress firewall for sandboxes",
		Long: `An egress firewall for sandboxes.

With no command, egress polices the network namespace that it runs in until it
gets SIGTERM. It needs NET_ADMIN and a profile, and its rules stay when it stops.

Each flag is also an environment variable: --rules-dir is ` + envPrefix + `RULES_DIR.`,
		Example: `  egress --profile fast-sandbox    police the sandboxes of a Fastlet pod
  egress check ./rules             check a rules folder; needs no root
  egress explain UID pypi.org:443  ask the running process why
  egress status --pool NAME        ask every pod of a pool, through kubectl`,
		Version:       version,
		SilenceUsage:  true,
		SilenceErrors: true,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if !runDaemon(cmd.Context(), readSettings(cmd.Flags(), os.Environ())) {
				return commands.ExitError{Code: 1}
			}
			return nil
		},
	}
	declareFlags(root.Flags())
	root.AddCommand(commands.All()...)
	root.AddCommand(cleanupCommand(), doctorCommand(), listSetCommand(), &cobra.Command{
		Use:   "version",
		Short: "Print the version",
		Args:  cobra.NoArgs,
		Run: func(cmd *cobra.Command, _ []string) {
			fmt.Fprintf(cmd.OutOrStdout(), "egress %s (%s, %s/%s)\n", version, runtime.Version(), runtime.GOOS, runtime.GOARCH)
		},
	})
	commands.Assist(root)
	return root
}
