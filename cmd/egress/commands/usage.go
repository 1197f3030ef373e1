package commands

import (
	"errors"
	"fmt"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"fastlet-egress/internal/spelling"
)

// Assist makes the commands under root answer a mistyped command or flag with the nearest right
// one, and complete the UIDs of sandboxes in a shell. It comes after the last AddCommand.
func Assist(root *cobra.Command) {
	root.InitDefaultCompletionCmd()
	root.SetFlagErrorFunc(explainFlagError)
	assist(root)
}

func assist(cmd *cobra.Command) {
	if !cmd.HasSubCommands() {
		addCompletions(cmd)
		return
	}
	cmd.Args = refuseUnknownCommand
	if !cmd.Runnable() { // cobra would print its help, and succeed, whatever follows it
		cmd.RunE = func(cmd *cobra.Command, _ []string) error { return cmd.Help() }
	}
	for _, child := range cmd.Commands() {
		assist(child)
	}
}

// refuseUnknownCommand takes the arguments of a command that has only subcommands.
func refuseUnknownCommand(cmd *cobra.Command, args []string) error {
	if len(args) == 0 {
		return nil
	}
	var names []string
	for _, child := range cmd.Commands() {
		if !child.Hidden {
			names = append(names, child.Name())
		}
	}
	return withAdvice(cmd, fmt.Errorf("unknown command %q for %q", args[0], cmd.CommandPath()), spelling.Closest(args[0], names))
}

func explainFlagError(cmd *cobra.Command, err error) error {
	// After a mistyped command, its flags are unknown too, but are not the mistake.
	if before := cmd.Flags().Args(); cmd.HasSubCommands() && len(before) > 0 {
		return refuseUnknownCommand(cmd, before)
	}
	var unknown *pflag.NotExistError
	if !errors.As(err, &unknown) {
		return withAdvice(cmd, err, nil)
	}
	var names []string
	cmd.Flags().VisitAll(func(flag *pflag.Flag) {
		if !flag.Hidden {
			names = append(names, flag.Name)
		}
	})
	typed := unknown.GetSpecifiedName()
	if letters := unknown.GetSpecifiedShortnames(); letters != "" {
		typed = letters // as in -json
	}
	closest := spelling.Closest(typed, names)
	for i := range closest {
		closest[i] = "--" + closest[i]
	}
	return withAdvice(cmd, err, closest)
}

func withAdvice(cmd *cobra.Command, err error, closest []string) error {
	if len(closest) > 0 {
		return fmt.Errorf("%w%s", err, spelling.Question(closest))
	}
	return fmt.Errorf("%w; see %s --help", err, cmd.CommandPath())
}
