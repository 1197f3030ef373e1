package commands

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"

	"github.com/spf13/cobra"

	"fastlet-egress/cmd/egress/commands/lint"
	"fastlet-egress/internal/budget"
)

type check struct {
	as, rules, key, memoryLimit string
	flatten, strict             bool
}

func checkCommand() *cobra.Command {
	var c check
	cmd := &cobra.Command{
		Use:   "check PATH",
		Short: "Check rules or a policy before they are published",
		Long: `Check a rules folder, one rule file, a ConfigMap manifest, a policy or a tenant
config with the daemon's own parsers. "-" is standard input. It needs no root and
no running egress.

Exit status: 0 if there is no error, 1 if there is, 2 if PATH cannot be read.`,
		Example: `  egress check ./rules
  egress check configmap.yaml --memory-limit 256Mi
  egress check policy.json --rules configmap.yaml
  egress check --flatten configmap.yaml > rollback.yaml`,
		Args: arguments(1, 1),
		RunE: withOutput(c.run),
	}
	cmd.Flags().StringVar(&c.as, "as", "", "read the file as a policy, config, manifest, or a key such as deny.always.feed")
	cmd.Flags().StringVar(&c.rules, "rules", "", "check a policy against the operator's rules in this folder or manifest")
	cmd.Flags().StringVar(&c.memoryLimit, "memory-limit", "", "estimate whether the rules fit in a container with this limit, such as 256Mi")
	cmd.Flags().BoolVar(&c.strict, "strict", false, "exit 1 for warnings too")
	cmd.Flags().BoolVar(&c.flatten, "flatten", false, "print the rules as a ConfigMap in the plain grammar of OpenSandbox's egress")
	cmd.Flags().StringVar(&c.key, "key", "", "with --flatten, print only this file")
	return cmd
}

func (c *check) run(out *output, args []string) error {
	if c.key != "" && !c.flatten {
		return errors.New("--key needs --flatten")
	}
	memoryLimit, err := c.parseMemoryLimit()
	if err != nil {
		return err
	}
	operator, err := loadRules(out, c.rules, args[0])
	if err != nil {
		return err
	}
	result, err := lint.Check(args[0], lint.Options{
		Stdin: out.cmd.InOrStdin(), As: c.as, OperatorRules: operator, MemoryLimit: memoryLimit, Room: roomToParse(),
	})
	if err != nil {
		return err
	}
	switch isPolicy := result.Kind == lint.Policy || result.Kind == lint.Config; {
	case operator != nil && !isPolicy:
		return fmt.Errorf("--rules is for checking a policy, and %s holds rules itself", args[0])
	case memoryLimit > 0 && isPolicy:
		return fmt.Errorf("--memory-limit is for the operator's rules, and %s is a %s", args[0], result.Kind)
	case c.flatten && isPolicy:
		return fmt.Errorf("--flatten is for the operator's rules, and %s is a %s", args[0], result.Kind)
	case c.flatten:
		err = c.printFlat(out, result)
	case out.json:
		err = out.encode(result)
	default:
		printResult(out, result)
	}
	if err == nil && (len(result.Errors) > 0 || c.strict && len(result.Warnings) > 0) {
		return errNegativeAnswer
	}
	return err
}

// parseMemoryLimit returns zero if the flag was not given.
func (c *check) parseMemoryLimit() (budget.Bytes, error) {
	if c.memoryLimit == "" {
		return 0, nil
	}
	limit, err := budget.ParseBytes(c.memoryLimit)
	switch {
	case err != nil:
		return 0, fmt.Errorf("--memory-limit: %w", err)
	case limit < budget.MiB:
		return 0, fmt.Errorf("--memory-limit: %s is too small for any container; give a unit, as in 256Mi", limit)
	}
	return limit, nil
}

// loadRules reads the path given to --rules, and returns nil if there is none. other is
// the path of the command's other input, as only one of the two can be standard input.
func loadRules(out *output, path, other string) (*lint.Result, error) {
	if path == "" {
		return nil, nil
	}
	if path == lint.Stdin && other == lint.Stdin {
		return nil, errors.New("standard input can be read only once")
	}
	rules, err := lint.Check(path, lint.Options{Stdin: out.cmd.InOrStdin(), LikeDaemon: true, Room: roomToParse()})
	switch {
	case err != nil:
		return nil, fmt.Errorf("--rules: %w", err)
	case len(rules.Errors) > 0:
		noteErrors(out, rules)
		return nil, fmt.Errorf("--rules: %s has errors", path)
	case rules.Overlay == nil:
		return nil, fmt.Errorf("--rules: %s is a %s, not the operator's rules", path, rules.Kind)
	case len(rules.Files)+len(rules.Configs) == 0:
		out.notef("warning: %s holds no rule file", path)
	}
	return rules, nil
}

func noteErrors(out *output, result *lint.Result) {
	for _, problem := range result.Errors {
		out.notef("error: %s", result.Locate(problem))
	}
}

func printResult(out *output, r *lint.Result) {
	for _, problem := range r.Errors {
		out.labelled("error", "%s", r.Locate(problem))
	}
	if len(r.Files) > 0 {
		files := newTable("FILE", "ADDRESSES", "NAMES", "PORTS", "SKIPPED")
		for _, f := range r.Files {
			files.add(f.File, strconv.Itoa(f.Addresses), strconv.Itoa(f.Names), strconv.Itoa(f.Ports), strconv.Itoa(f.Skipped))
		}
		out.table(files)
		out.linef("")
	}
	if len(r.Policies) > 0 {
		policies := newTable("POLICY", "DIALECT", "DEFAULT", "RULES")
		for _, p := range r.Policies {
			policies.add(p.File, p.Dialect, string(p.Default), strconv.Itoa(p.Rules))
		}
		out.table(policies)
		out.linef("")
	}
	if m := r.Memory; m != nil {
		out.labelled("memory", "%s to load and %s to update all keys at once; a limit of %s leaves %s for rules", m.Load, m.Replace, m.Limit, m.Room)
	}
	for _, problem := range r.Warnings {
		out.labelled("warning", "%s", r.Locate(problem))
	}

	warnings := count(len(r.Warnings)+r.MoreWarnings, "warning")
	if hidden := r.MoreErrors + r.MoreWarnings; hidden > 0 {
		warnings += fmt.Sprintf(" (%d not shown)", hidden)
	}
	switch {
	case len(r.Errors) > 0:
		out.labelled("failed", "%s, %s", count(len(r.Errors)+r.MoreErrors, "error"), warnings)
	case r.AuditDigest != "":
		out.labelled("ok", "%s; digest %s, audit digest %s", warnings, r.Digest, r.AuditDigest)
	case r.Digest != "":
		out.labelled("ok", "%s; digest %s", warnings, r.Digest)
	default:
		out.labelled("ok", "%s", warnings)
	}
}

// printFlat prints nothing for rules with errors, because an incomplete deny list would
// open whatever it lacks.
func (c *check) printFlat(out *output, r *lint.Result) error {
	noteErrors(out, r)
	if len(r.Errors) > 0 {
		return nil
	}
	flat := r.Flatten()
	if c.key != "" {
		text, known := flat.Files[c.key]
		if !known {
			return fmt.Errorf("--key: %q: want one of %s", c.key, list(slices.Sorted(maps.Keys(flat.Files))))
		}
		flat.Files = map[string]string{c.key: text}
	}
	for _, problem := range r.Warnings {
		out.notef("warning: %s", r.Locate(problem))
	}
	for _, lost := range flat.Lost {
		out.notef("not carried over: %s", lost)
	}
	switch {
	case out.json:
		return out.encode(struct {
			Files map[string]string `json:"files"`
			Lost  []string          `json:"notCarriedOver"`
		}{flat.Files, append([]string{}, flat.Lost...)})
	case c.key != "" || r.Kind == lint.RuleFile: // a ConfigMap of one file would empty the others
		for _, text := range flat.Files {
			out.write(text)
		}
	default:
		out.write(flat.ConfigMap())
	}
	return nil
}
