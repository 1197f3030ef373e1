// Package commands holds the operator's commands. They print to the command's
// own streams and end with an ExitError when the exit status is not 0.
package commands

import (
	"fmt"

	"github.com/spf13/cobra"
)

// ExitError is how a command fails. It has said all there is to say by then,
// so the caller only exits with Code.
type ExitError struct{ Code int }

func (e ExitError) Error() string { return fmt.Sprintf("exit status %d", e.Code) }

// All returns the commands, newly made.
func All() []*cobra.Command {
	return nil
}
