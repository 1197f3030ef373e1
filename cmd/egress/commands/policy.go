package commands

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/url"

	"github.com/spf13/cobra"

	"fastlet-egress/internal/policy"
	"fastlet-egress/subjects/api"
	"fastlet-egress/subjects/api/inspect"
)

func policyCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "policy",
		Short: "Read or change a running sandbox's policy",
		Long: `Read or change a running sandbox's policy. A change is stored and in force when the
command returns. A sandbox's name or address serves as well as its UID; a
sidecar's is "pod".`,
	}
	for _, sub := range []*cobra.Command{policyGetCommand(), policySetCommand(), policyAllowCommand(), policyDenyCommand()} {
		sub.Flags().Bool(jsonFlag, false, "print JSON, for scripts")
		cmd.AddCommand(sub)
	}
	return cmd
}

func policyGetCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "get UID",
		Short: "Print a sandbox's policy",
		Long: `Print a sandbox's own policy, without the operator's rules. With --json it comes
with its revision, and "policy set" then refuses the edited file if somebody else
has changed the policy meanwhile.`,
		Example: "  egress policy get web-1 --json > policy.json",
		Args:    arguments(1, 1),
	}
	ds := withDaemons(cmd)
	cmd.RunE = withOutput(func(out *output, args []string) error {
		d, uid, err := ds.find(out, args[0])
		if err != nil {
			return err
		}
		current, err := call[inspect.SubjectPolicy](cmd.Context(), d, http.MethodGet, subjectPath(uid)+"/policy", nil)
		if err != nil {
			return err
		}
		if out.json {
			return out.encode(withPod(d, current))
		}
		return printPolicy(out, current.Policy)
	})
	return cmd
}

func policySetCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "set UID FILE",
		Short: "Replace a sandbox's policy",
		Long: `Replace a sandbox's policy with the one in FILE, in any dialect. "-" is standard
input. FILE may also be what "policy get --json" or "suggest --json" has printed.`,
		Example: `  egress policy set web-1 policy.json --dry-run
  egress suggest web-1 --ports | egress policy set web-1 -`,
		Args: arguments(2, 2),
	}
	edit := withPolicyEdit(cmd)
	cmd.RunE = withOutput(func(out *output, args []string) error {
		file, err := readPolicyFile(args[1], cmd.InOrStdin())
		if err != nil {
			return err
		}
		if expected := edit.expected(); expected != nil {
			file.Expected = expected
		}
		_, err = edit.send(out, args[0], http.MethodPut, file)
		return err
	})
	return cmd
}

func policyAllowCommand() *cobra.Command {
	return amendCommand(policy.Allow, &cobra.Command{
		Short: "Let a sandbox reach one more target",
		Long: `Let a sandbox reach a name, a wildcard, an address or a CIDR: on one TCP port, on a
range such as 8000-8010, or else with all traffic. Nothing more is opened. If the
policy's dialect cannot be that exact, the command refuses and says why.

The allow overrules the policy's deny of the same or a wider target. The command
names the rules that still win, such as a narrower deny or the operator's.

Exit status: 0 done, 1 another rule still denies all of the target, 2 error.`,
		Example: `  egress policy allow web-1 pypi.org:443
  egress policy allow web-1 '*.githubusercontent.com:443' --dry-run
  egress policy allow pod '[2001:db8::/32]:5432'`,
	})
}

func policyDenyCommand() *cobra.Command {
	return amendCommand(policy.Deny, &cobra.Command{
		Short: "Keep a sandbox from a target",
		Long: `Keep a sandbox from a name, a wildcard, an address or a CIDR: on one TCP port, on a
range, or else for all traffic. Open flows go on unless --drop-established is given.

Exit status: 0 done, 1 another rule still allows all of the target, 2 error.`,
		Example: "  egress policy deny web-1 paste.example --drop-established",
	})
}

func amendCommand(action policy.Action, cmd *cobra.Command) *cobra.Command {
	cmd.Use, cmd.Args = string(action)+" UID TARGET[:PORT]", arguments(2, 2)
	edit := withPolicyEdit(cmd)
	cmd.RunE = withOutput(func(out *output, args []string) error {
		if _, err := policy.ParseAmendment(action, args[1]); err != nil {
			return err
		}
		change, err := edit.send(out, args[0], http.MethodPatch, inspect.AmendRequest{Action: action, Target: args[1], Expected: edit.expected()})
		if err == nil && change.Effect != nil && !change.Effect.Holds {
			return errNegativeAnswer
		}
		return err
	})
	return cmd
}

// policyEdit is what the commands that change a policy have in common.
type policyEdit struct {
	*daemons
	dryRun, dropEstablished bool
	revision                uint64
}

func withPolicyEdit(cmd *cobra.Command) *policyEdit {
	e := &policyEdit{daemons: withDaemons(cmd)}
	e.changes = true
	e.flags.BoolVar(&e.dryRun, "dry-run", false, "check the change and show it, but change nothing")
	e.flags.BoolVar(&e.dropEstablished, "drop-established", false, "also end the open flows that the new policy forbids")
	e.flags.Uint64Var(&e.revision, "revision", 0, "refuse the change unless the policy has this revision")
	return e
}

func (e *policyEdit) expected() *uint64 {
	if !e.flags.Changed("revision") {
		return nil
	}
	return &e.revision
}

// send makes the change, and prints it.
func (e *policyEdit) send(out *output, who, method string, body any) (change inspect.PolicyChange, err error) {
	d, uid, err := e.find(out, who)
	if err != nil {
		return change, err
	}
	r := request{method: method, path: inspect.Prefix + subjectPath(uid) + "/policy"}
	r.query = url.Values{api.DryRun: {fmt.Sprint(e.dryRun)}, api.DropEstablished: {fmt.Sprint(e.dropEstablished)}}
	if r.body, err = json.Marshal(body); err != nil {
		return change, err
	}
	change, _, err = send[inspect.PolicyChange](out.cmd.Context(), d, r)
	switch {
	case hasStatus(err, http.StatusPreconditionFailed):
		return change, fmt.Errorf("%w; the policy has changed since it was read, so get it again", err)
	case err != nil:
		return change, err
	case out.json:
		return change, out.encode(withPod(d, change))
	}
	if err := printChange(out, d, change); err != nil {
		return change, err
	}
	if change.Effect != nil {
		printEffect(out, e.daemons, *change.Effect)
	}
	return change, nil
}

func printChange(out *output, d *daemon, change inspect.PolicyChange) error {
	removed, added, err := diffPolicies(change.Previous, change.Policy)
	if err != nil {
		return err
	}
	for _, line := range removed {
		out.linef("- %s", line)
	}
	for _, line := range added {
		out.linef("+ %s", line)
	}
	who := change.UID + d.onPod()
	switch {
	case change.Effect != nil && string(change.Previous) == string(change.Policy):
		out.linef("The policy of %s stays as it is.", who)
	case change.DryRun:
		out.linef("Dry run: %s would get revision %d. Nothing has changed.", who, change.Revision)
	default:
		out.linef("%s now has revision %d.", who, change.Revision)
	}
	switch {
	case change.Dropped == nil:
	case *change.Dropped == 0:
		out.linef("Ended no open TCP flow.")
	default:
		out.linef("Ended about %s.", count(*change.Dropped, "open TCP flow"))
	}
	for _, warning := range change.Warnings {
		out.paragraph("warning", warning)
	}
	return nil
}

func printEffect(out *output, ds *daemons, effect inspect.Effect) {
	for _, x := range effect.Exceptions {
		out.paragraph("warning", fmt.Sprintf("%s is still %s, by %s", x.Target, verdictWord(x.Allowed), x.Rule))
		if !effect.Holds {
			printAdvice(out, ds, x.Decision)
		}
	}
	for _, note := range effect.Notes {
		out.paragraph("note", note)
	}
}
