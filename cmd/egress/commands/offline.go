package commands

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"fastlet-egress/cmd/egress/commands/lint"
	"fastlet-egress/internal/policy"
	"fastlet-egress/subjects"
	"fastlet-egress/subjects/api/inspect"
	"fastlet-egress/subjects/leases"
)

// offline explains from files, for a subject that holds no lease yet.
type offline struct {
	rules, policy string
	mode, profile string
	addresses     []string
}

func (o *offline) declare(cmd *cobra.Command) {
	flags := cmd.Flags()
	flags.StringVar(&o.rules, "rules", "", "offline: the operator's rules, as a folder or a ConfigMap manifest")
	flags.StringVar(&o.policy, "policy", "", "offline: the sandbox's policy (without one, default allow)")
	flags.StringSliceVar(&o.addresses, "address", nil, "offline: what the name resolves to")
	flags.StringVar(&o.mode, "mode", "dns+nft", "offline: dns, dns+nft or dns+nft+proxy")
	flags.StringVar(&o.profile, "profile", "fast-sandbox", "offline: fast-sandbox or sidecar")
}

func (o *offline) chosen() bool { return o.rules != "" || o.policy != "" }

func (o *offline) explain(out *output, target inspect.Target) (e inspect.Explanation, err error) {
	c := inspect.Case{Subject: subjects.Description{State: subjects.Active, Book: leases.NewBook(0)}}
	if c.Subject.Rules, err = o.evaluator(out); err != nil {
		return e, err
	}
	var answer policy.Resolution
	for _, text := range o.addresses {
		addr, err := netip.ParseAddr(strings.TrimSpace(text))
		if err != nil {
			return e, fmt.Errorf("--address: %s is not an address", policy.Quote(text))
		}
		answer.Addrs = append(answer.Addrs, policy.TimedAddr{Addr: addr.WithZone("")})
	}
	if len(answer.Addrs) > 0 {
		if target.Name == "" {
			return e, errors.New("--address is for a HOST that is a name")
		}
		c.Resolve = func(context.Context, policy.Name, []netip.Addr, bool) (policy.Resolution, error) { return answer, nil }
	}
	e = c.Explain(out.cmd.Context(), target)
	if o.policy == "" {
		e.Notes = append(e.Notes, "With no --policy, this is a sandbox under default allow.")
	}
	return e, nil
}

func (o *offline) evaluator(out *output) (policy.Evaluator, error) {
	sidecar := o.profile == "sidecar"
	rules := policy.Evaluator{
		Pod:     &policy.Pod{Sidecar: sidecar, NamesOnly: sidecar && o.mode == "dns", Proxy: o.mode == "dns+nft+proxy"},
		Overlay: &policy.Overlay{},
		Policy:  policy.MustParse(`{"defaultAction":"allow"}`),
	}
	rules.Pod.Interception.HasCA = true
	if !sidecar && o.profile != "fast-sandbox" {
		return rules, fmt.Errorf("--profile: %s: want fast-sandbox or sidecar", policy.Quote(o.profile))
	}
	if !slices.Contains([]string{"dns", "dns+nft", "dns+nft+proxy"}, o.mode) {
		return rules, fmt.Errorf("--mode: %s: want dns, dns+nft or dns+nft+proxy", policy.Quote(o.mode))
	}
	operator, err := loadRules(out, o.rules, o.policy)
	if operator != nil {
		rules.Overlay = operator.Overlay
	}
	if err != nil || o.policy == "" {
		return rules, err
	}

	file, err := lint.Check(o.policy, lint.Options{Stdin: out.cmd.InOrStdin(), OperatorRules: operator, Room: roomToParse()})
	switch {
	case err != nil:
		return rules, fmt.Errorf("--policy: %w", err)
	case file.Kind != lint.Policy && file.Kind != lint.Config:
		return rules, fmt.Errorf("--policy: %s is not a JSON policy", o.policy)
	case len(file.Errors) > 0:
		noteErrors(out, file)
		return rules, fmt.Errorf("--policy: %s has errors", o.policy)
	case file.Policy.Dialect() == policy.ConfigRef:
		return rules, fmt.Errorf("--policy: it names a config, so --rules has to hold config.%s.json", file.Policy.ConfigID())
	}
	rules.Policy = file.Policy
	return rules, nil
}
