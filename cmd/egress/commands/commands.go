// Package commands holds the operator's commands. They print to the cobra
// command's streams. A command whose answer is negative returns an ExitError. The
// caller prints any other error through Printable, and exits with status 2.
package commands

import (
	"fmt"

	"github.com/spf13/cobra"
)

// ExitError asks the caller to exit with Code and to print nothing, because the
// command has printed its answer already.
type ExitError struct{ Code int }

func (e ExitError) Error() string { return fmt.Sprintf("exit status %d", e.Code) }

// errNegativeAnswer ends explain for a denied flow, and check for rules with errors.
var errNegativeAnswer = ExitError{Code: 1}

// All returns the commands, newly made.
func All() []*cobra.Command {
	all := []*cobra.Command{
		checkCommand(), explainCommand(), statusCommand(), subjectsCommand(), eventsCommand(), flowsCommand(),
		suggestCommand(), previewCommand(), quarantineCommand(), releaseCommand(),
	}
	for _, cmd := range all {
		cmd.Flags().Bool(jsonFlag, false, "print JSON, for scripts")
	}
	return append(all, policyCommand(), requestCommand())
}

// arguments is cobra.RangeArgs with the usage line as its error.
func arguments(least, most int) cobra.PositionalArgs {
	return func(cmd *cobra.Command, args []string) error {
		if len(args) < least || len(args) > most {
			return fmt.Errorf("usage: %s", cmd.UseLine())
		}
		return nil
	}
}
