package commands

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/url"

	"github.com/spf13/cobra"

	"fastlet-egress/internal/policy"
	"fastlet-egress/subjects/api/inspect"
)

func suggestCommand() *cobra.Command {
	var dialect string
	cmd := &cobra.Command{
		Use:   "suggest UID",
		Short: "Print the tightest policy that covers what a sandbox has used",
		Long: `Print a default-deny policy that allows the names which resolved for a sandbox and
the addresses which it dialled directly. Run it open once, then lock it down.
Read the policy first: it also allows whatever the sandbox should not have done.

Only the policy goes to standard output. Standard error says what was left out,
and whether the sandbox used more than egress could remember. With --json, the
policy comes in an object that holds those notes too.`,
		Example: "  egress suggest web-1 > policy.json\n  egress suggest web-1 --dialect allow_out",
		Args:    arguments(1, 1),
	}
	d := withDaemon(cmd)
	cmd.Flags().StringVar(&dialect, "dialect", "egress", "write the policy with egress rules, as OpenSandbox does, or as an allow_out list")
	cmd.RunE = withOutput(func(out *output, args []string) error {
		s, err := call[inspect.Suggestion](cmd.Context(), d, http.MethodGet, "suggest", url.Values{"subject": {args[0]}, "dialect": {dialect}})
		if err != nil {
			return err
		}
		for _, note := range s.Notes {
			out.notef("note: %s", note)
		}
		if out.json {
			return out.encode(s)
		}
		return printPolicy(out, s.Policy)
	})
	return cmd
}

// printPolicy gives each rule one line, which makes it easy to strike out.
func printPolicy(out *output, text json.RawMessage) error {
	var p struct {
		DefaultAction policy.Action     `json:"defaultAction"`
		Egress        []json.RawMessage `json:"egress"`
	}
	if err := json.Unmarshal(text, &p); err != nil {
		return fmt.Errorf("reading the suggestion: %w", err)
	}
	if p.DefaultAction == "" {
		return out.encode(text) // in allow_out, indenting gives each entry a line
	}
	out.linef("{")
	out.linef(`  "defaultAction": %q,`, p.DefaultAction)
	out.linef(`  "egress": [`)
	for i, rule := range p.Egress {
		if i < len(p.Egress)-1 {
			rule = append(rule, ',')
		}
		out.linef("    %s", rule)
	}
	out.linef("  ]")
	out.linef("}")
	return nil
}
