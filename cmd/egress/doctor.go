package main

import (
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"text/tabwriter"

	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"

	"fastlet-egress/cmd/egress/commands"
	"fastlet-egress/nft"
	"fastlet-egress/subjects/devices"
)

// ipvsDevice holds the Service addresses when kube-proxy runs in IPVS mode.
const ipvsDevice = "kube-ipvs0"

// doctorSettings are the settings that change what the doctor says.
var doctorSettings = []string{"PROFILE", "SCOPE", "DISABLE_KERNEL_FEATURES", "REQUIRE_KERNEL_FEATURES"}

func doctorCommand() *cobra.Command {
	doctor := &cobra.Command{
		Use:   "doctor",
		Short: "Check whether this kernel can run egress",
		Long: `Check whether this kernel can run egress, and say what is lost for each
optional feature that it lacks. It needs NET_ADMIN, and changes no rules; the
kernel may load modules. It reads the daemon's environment variables, and
assumes the fast-sandbox profile if they name none.

The exit status is 1 if the daemon could not start here.`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			s := readSettings(cmd.Flags(), os.Environ())
			if s.Profile == "" {
				s = readSettings(cmd.Flags(), append([]string{envPrefix + "PROFILE=" + string(fastSandbox)}, os.Environ()...))
			}
			if err := errors.Join(s.errors...); err != nil {
				return err
			}
			if !examineKernel(cmd.OutOrStdout(), s) {
				return commands.ExitError{Code: 1}
			}
			return nil
		},
	}
	declareFlags(doctor.Flags(), doctorSettings...)
	return doctor
}

// examineKernel reports whether the daemon could start.
func examineKernel(out io.Writer, s *settings) bool {
	var system unix.Utsname
	if unix.Uname(&system) == nil {
		fmt.Fprintf(out, "Linux %s, profile %s\n\n", unix.ByteSliceToString(system.Release[:]), s.Profile)
	}
	cfg, err := s.probeKernel()
	if err == nil {
		printFeatures(out, s, cfg)
		err = s.checkRequiredFeatures(cfg)
	}
	if device, _ := devices.Find(ipvsDevice); device.Index != 0 {
		fmt.Fprint(out, "kube-proxy runs in IPVS mode here. Service addresses are then the node's own, so under\n"+
			"SCOPE=node no policy can open them to a sandbox. Lookups are still answered.\n\n")
	}
	if err != nil {
		fmt.Fprintf(out, "egress cannot run here:\n  %s\n", strings.ReplaceAll(err.Error(), "\n", "\n  "))
		return false
	}
	fmt.Fprintln(out, "egress can run here.")
	return true
}

func printFeatures(out io.Writer, s *settings, cfg nft.Config) {
	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "FEATURE\tSTATE\tNEEDS")
	var losses strings.Builder
	for _, feature := range nft.Features() {
		state := "missing"
		switch {
		case cfg.Has(feature):
			state = "ok"
		case slices.Contains(s.DisabledFeatures, feature):
			state = "disabled"
		case !slices.Contains(cfg.Without, feature):
			state = "unused" // it builds on a feature that is missing or disabled
		}
		fmt.Fprintf(table, "%s\t%s\t%s\n", feature, state, feature.Needs())
		if loss := feature.Loss(s.Scope); loss != "" && !cfg.Has(feature) {
			fmt.Fprintf(&losses, "Without %s, %s.\n", feature, loss)
		}
	}
	table.Flush()
	if losses.Len() > 0 {
		fmt.Fprintf(out, "\n%s", &losses)
	}
	fmt.Fprintln(out)
}
