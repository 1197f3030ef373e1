// Package commands holds the operator's commands. They print to the command's
// own streams. One that has given a negative answer ends with an ExitError; any
// other error is for the caller to print, with exit status 2.
package commands

import (
	"fmt"

	"github.com/spf13/cobra"
)

// ExitError is a command's way to say no. It has said all there is to say by
// then, so the caller only exits with Code.
type ExitError struct{ Code int }

func (e ExitError) Error() string { return fmt.Sprintf("exit status %d", e.Code) }

// errNo is a denied flow, or rules with errors.
var errNo = ExitError{Code: 1}

// All returns the commands, newly made.
func All() []*cobra.Command {
	all := []*cobra.Command{
		checkCommand(), explainCommand(), subjectsCommand(), eventsCommand(), suggestCommand(), quarantineCommand(), releaseCommand(),
	}
	for _, cmd := range all {
		cmd.Flags().Bool(jsonFlag, false, "print JSON, for scripts")
	}
	return all
}

// arguments is cobra.RangeArgs with a message that shows what is wanted.
func arguments(least, most int) cobra.PositionalArgs {
	return func(cmd *cobra.Command, args []string) error {
		if len(args) < least || len(args) > most {
			return fmt.Errorf("usage: %s", cmd.UseLine())
		}
		return nil
	}
}
