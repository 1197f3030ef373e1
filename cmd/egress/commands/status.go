package commands

import (
	"context"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"fastlet-egress/subjects/api/inspect"
)

func statusCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "status",
		Short: "Say whether egress is well, and which rules it enforces",
		Long: `Show the version, the digests of the rules in force, the sandboxes, the kernel's
features, the memory budget and the CA, and name whatever is wrong.

With --pool or --selector it gives each pod a line, and says which pods have which
revision. A pod that does not answer counts as wrong, and so do revisions that differ.

Exit status: 0 all is well, 1 something is wrong, 2 error.`,
		Example: "  egress status\n  egress status --pool egress-pool -n opensandbox-dataplane",
		Args:    arguments(0, 0),
	}
	ds := withDaemons(cmd)
	cmd.RunE = withOutput(func(out *output, _ []string) error {
		all, err := ds.list(out)
		if err != nil {
			return err
		}
		answers := askSideBySide(out, ds, all, func(ctx context.Context, d *daemon) (inspect.Status, error) {
			return call[inspect.Status](ctx, d, http.MethodGet, "status", nil)
		})
		switch {
		case out.cmd.Context().Err() != nil:
			return errInterrupted
		case ds.remote():
			return reportPool(out, summarisePool(answers))
		case hasStatus(answers[0].err, http.StatusServiceUnavailable): // it runs, but is starting or stopping
			return reportUnavailable(out, answers[0].err)
		case answers[0].err != nil:
			return answers[0].err
		}
		return reportStatus(out, answers[0].value)
	})
	return cmd
}

func reportUnavailable(out *output, cause error) error {
	if !out.json {
		out.labelled("error", "%v", cause)
	} else if err := out.encode(map[string][]string{"problems": {cause.Error()}}); err != nil {
		return err
	}
	return errNegativeAnswer
}

func reportStatus(out *output, s inspect.Status) error {
	if !out.json {
		printStatus(out, s)
	} else if err := out.encode(s); err != nil {
		return err
	}
	if len(s.Problems) > 0 {
		return errNegativeAnswer
	}
	return nil
}

func printStatus(out *output, s inspect.Status) {
	facts := newTable("Version", s.Version)
	facts.add("Profile", s.Profile+", mode "+s.Mode)
	facts.add("Started", s.Started.Local().Format(time.DateTime))
	facts.add("Digest", s.Digest)
	facts.add("Configs", s.ConfigsDigest)
	facts.add("Audit", s.AuditDigest)
	facts.add("Flow log", onOrOff(s.FlowLog))
	facts.add("Subjects", fmt.Sprintf("%d active, %d denying, %d quarantined", s.Subjects.Active, s.Subjects.Denying, s.Subjects.Quarantined))
	facts.add("Kernel", describeFeatures(s.KernelFeatures))
	facts.add("Memory", describeMemory(s.Memory))
	if s.CA != nil {
		facts.add("CA", "expires "+s.CA.Expires.Local().Format(time.DateTime))
	}
	out.table(facts)

	accounts := newTable("BUDGET", "HELD", "LEFT")
	for _, use := range slices.Sorted(maps.Keys(s.Memory.Budget)) {
		accounts.add(string(use), size(s.Memory.Budget[use].Held), size(s.Memory.Budget[use].Left))
	}
	out.linef("")
	out.table(accounts)
	out.linef("")
	for _, warning := range s.Warnings {
		out.labelled("warning", "%s", warning)
	}
	for _, problem := range s.Problems {
		out.labelled("error", "%s", problem)
	}
	if len(s.Problems) == 0 {
		out.labelled("ok", "the published rules are in force")
	}
}

func onOrOff(on bool) string {
	if on {
		return "on"
	}
	return "off"
}

func describeFeatures(has map[string]bool) string {
	missing := slices.DeleteFunc(slices.Sorted(maps.Keys(has)), func(feature string) bool { return has[feature] })
	if len(missing) == 0 {
		return "all optional features"
	}
	return "without " + list(missing) + "; see egress doctor"
}

func describeMemory(m inspect.Memory) string {
	if m.Usage == 0 {
		return "limit " + size(m.Limit)
	}
	return size(m.Usage) + " of " + size(m.Limit)
}
