package commands

import (
	"fmt"
	"net/http"
	"net/url"

	"github.com/spf13/cobra"

	"fastlet-egress/subjects/api/inspect"
)

func suggestCommand() *cobra.Command {
	var dialect string
	var ports, wildcards bool
	cmd := &cobra.Command{
		Use:   "suggest UID",
		Short: "Print the tightest policy that covers what a sandbox has used",
		Long: `Print a default-deny policy that allows the names which resolved for a sandbox and
the addresses which it dialled directly. Run it open once, then lock it down.
That also works for a while after the sandbox has gone.
Read the policy first: it also allows whatever the sandbox should not have done.

Only the policy goes to standard output. Standard error says what was left out,
and whether the sandbox used more than egress could remember. With --json, the
policy comes in an object that holds those notes too.`,
		Example: "  egress suggest web-1 --ports > policy.json\n  egress suggest web-1 --dialect allow_out",
		Args:    arguments(1, 1),
	}
	ds := withDaemons(cmd)
	cmd.Flags().StringVar(&dialect, "dialect", "egress", "write the policy with egress rules, as OpenSandbox does, or as an allow_out list")
	cmd.Flags().BoolVar(&ports, "ports", false, "hold each name to the TCP ports that it was used on")
	cmd.Flags().BoolVar(&wildcards, "wildcards", false, "write *.DOMAIN for two or more names directly below DOMAIN, unless strangers can take names there")
	cmd.RunE = withOutput(func(out *output, args []string) error {
		d, uid, err := ds.find(out, args[0])
		if err != nil {
			return err
		}
		query := url.Values{"subject": {uid}, "dialect": {dialect}, "ports": {fmt.Sprint(ports)}, "wildcards": {fmt.Sprint(wildcards)}}
		s, err := call[inspect.Suggestion](cmd.Context(), d, http.MethodGet, "suggest", query)
		if err != nil {
			return err
		}
		for _, note := range s.Notes {
			out.notef("note: %s", note)
		}
		if out.json {
			return out.encode(withPod(d, s))
		}
		return printPolicy(out, s.Policy)
	})
	return cmd
}
