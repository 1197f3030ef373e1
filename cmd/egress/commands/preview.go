package commands

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"strconv"

	"github.com/spf13/cobra"

	"fastlet-egress/cmd/egress/commands/lint"
	"fastlet-egress/internal/policy"
	"fastlet-egress/subjects/api/inspect"
)

type preview struct {
	*daemons
	policyPath, rulesPath string

	// The candidates. Either may be nil.
	policy *policy.Policy
	rules  *lint.Result
}

func previewCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "preview [UID] --policy FILE | --rules PATH",
		Short: "List what has been used and a new policy or new rules would deny",
		Long: `Judge the names that sandboxes have looked up, and their flow records, by a policy or
by the operator's rules that are not in force yet. It changes nothing. Without a
UID it covers every sandbox, and the finished ones whose history is still kept.

PATH is a folder or a ConfigMap manifest. It stands for all of the operator's
rules, so a key that it lacks counts as removed.

Exit status: 0 if nothing would be denied, 1 if something would, 2 error.`,
		Example: `  egress preview web-1 --policy policy.json
  egress preview --pool agents --rules configmap.yaml`,
		Args: arguments(0, 1),
	}
	p := &preview{daemons: withDaemons(cmd)}
	cmd.Flags().StringVar(&p.policyPath, "policy", "", "the candidate for the sandbox's policy")
	cmd.Flags().StringVar(&p.rulesPath, "rules", "", "the candidate for the operator's rules")
	cmd.RunE = withOutput(p.run)
	return cmd
}

func (p *preview) run(out *output, args []string) error {
	if err := p.readCandidates(out); err != nil {
		return err
	}
	whom, err := p.list(out)
	if err != nil {
		return err
	}
	query := url.Values{}
	if len(args) == 1 {
		places, err := p.findAll(out, args[0])
		if err != nil {
			return err
		}
		whom = daemonsOf(places)
		query.Set("subject", places[0].uid)
	}
	answers, err := askEach(out, p.daemons, whom, func(ctx context.Context, d *daemon) (inspect.Preview, error) {
		if p.rules == nil {
			return p.judgeThere(ctx, d, query)
		}
		return p.judgeHere(ctx, d, query)
	})
	if err != nil {
		return err
	}
	return p.report(out, answers)
}

func (p *preview) readCandidates(out *output) (err error) {
	if p.policyPath == "" && p.rulesPath == "" {
		return errors.New("give --policy FILE, --rules PATH or both")
	}
	if p.rules, err = loadRules(out, p.rulesPath, p.policyPath); err != nil {
		return err
	}
	if p.rules != nil && p.rules.Kind == lint.RuleFile {
		out.notef("warning: %s is one key, so the others, such as allow.always, count as removed", p.rulesPath)
	}
	if p.policyPath == "" {
		return nil
	}
	file, err := readPolicyFile(p.policyPath, out.cmd.InOrStdin())
	if err != nil {
		return fmt.Errorf("--policy: %w", err)
	}
	if p.policy, err = policy.Parse(file.Policy); err != nil {
		return fmt.Errorf("--policy: %w", err)
	}
	if id := p.policy.ConfigID(); id != "" && p.rules != nil {
		p.policy = p.rules.Configs[id]
		if p.policy == nil {
			return fmt.Errorf("--policy: it names a config, so --rules has to hold config.%s.json", id)
		}
	}
	return nil
}

// judgeThere sends a policy to the daemon, which has the operator's rules.
func (p *preview) judgeThere(ctx context.Context, d *daemon, query url.Values) (inspect.Preview, error) {
	body, err := json.Marshal(policyFile{Policy: json.RawMessage(p.policy.String())})
	if err != nil {
		return inspect.Preview{}, err
	}
	result, _, err := send[inspect.Preview](ctx, d, request{method: http.MethodPost, path: inspect.Prefix + "preview", query: query, body: body})
	return result, err
}

// judgeHere fetches the history, so that the rules are parsed once, and outside the daemon.
func (p *preview) judgeHere(ctx context.Context, d *daemon, first url.Values) (result inspect.Preview, _ error) {
	for query := first; ; {
		page, err := call[inspect.HistoryPage](ctx, d, http.MethodGet, "uses", query)
		if err != nil {
			return result, err
		}
		pod := page.Pod.Pod()
		for _, h := range page.Subjects {
			if p.policy != nil {
				result.Add(policy.Evaluator{Pod: pod, Overlay: p.rules.Overlay, Policy: p.policy}, h, nil)
			} else if err := result.AddUnderOverlay(pod, p.rules.Overlay, h); err != nil {
				return result, fmt.Errorf("the policy of %s: %w", h.UID, err)
			}
		}
		if page.Next <= query.Get("after") {
			return result, nil
		}
		query = url.Values{"after": {page.Next}}
	}
}

func (p *preview) report(out *output, answers []answer[inspect.Preview]) error {
	var subjects, uses, denied, unlisted int
	var overflowed []string
	rows := p.newTable("SUBJECT", "NAME", "DESTINATION", "FLOWS", "DENIED BY")
	for _, a := range answers {
		subjects += a.value.Subjects
		uses += a.value.Uses
		denied += len(a.value.Denials) + a.value.More
		unlisted += a.value.More
		overflowed = append(overflowed, a.value.Overflowed...)
		for _, denial := range a.value.Denials {
			if !out.json {
				rows.addFrom(a.daemon, denialCells(denial)...)
			} else if err := out.encodeLine(withPod(a.daemon, denial)); err != nil {
				return err
			}
		}
	}
	if denied > 0 && !out.json {
		out.table(rows)
	}
	if unlisted > 0 {
		out.notef("note: %d more are not listed; give a UID to see one sandbox's", unlisted)
	}
	if len(overflowed) > 0 {
		out.notef("warning: %s used more than the history holds, so more may be denied; the first is %s", count(len(overflowed), "subject"), overflowed[0])
	}
	if uses == 0 {
		out.notef("warning: the history is empty, so this shows nothing; it begins when egress starts")
	}
	if !out.json {
		out.linef("%d of %s would be denied, in %s.", denied, count(uses, "recent use"), count(subjects, "subject"))
	}
	if denied > 0 {
		return errNegativeAnswer
	}
	return nil
}

func denialCells(d inspect.Denial) []string {
	destination, flows, rule := "lookup", "", d.Rule
	if d.Address.IsValid() {
		destination, flows = d.Address.String(), strconv.FormatUint(d.Flows, 10)
		if d.Port != 0 {
			destination = net.JoinHostPort(destination, strconv.Itoa(int(d.Port)))
		}
		destination += " " + d.Protocol
	}
	if d.DeniedNow {
		rule += " (already)"
	}
	return []string{d.Subject, string(d.Name), destination, flows, rule}
}
