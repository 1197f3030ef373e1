package commands

import (
	"context"
	"net/http"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"fastlet-egress/subjects/api/inspect"
)

// completionTimeout is as long as somebody who has pressed Tab will wait.
const completionTimeout = 2 * time.Second

// addCompletions completes a first argument that the usage line calls UID, and --subject.
func addCompletions(cmd *cobra.Command) {
	if cmd.Flags().Lookup("subject") != nil {
		_ = cmd.RegisterFlagCompletionFunc("subject", completeUID) // fails only for a flag that is missing or has a function
	}
	words := strings.Fields(cmd.Use)
	switch {
	case len(words) == 1:
		cmd.ValidArgsFunction = cobra.NoFileCompletions
	case strings.Trim(words[1], "[]") == "UID":
		cmd.ValidArgsFunction = func(cmd *cobra.Command, args []string, typed string) ([]cobra.Completion, cobra.ShellCompDirective) {
			if len(args) > 0 {
				return nil, cobra.ShellCompDirectiveDefault
			}
			return completeUID(cmd, args, typed)
		}
	}
}

// completeUID asks only the daemon on this machine: a Tab must not start a kubectl for each pod of a pool.
func completeUID(cmd *cobra.Command, _ []string, typed string) (uids []cobra.Completion, _ cobra.ShellCompDirective) {
	flags := cmd.Flags()
	addr, _ := flags.GetString("http-addr")
	token, _ := flags.GetString("token")
	d, err := localDaemon(addr, token)
	if err != nil || asksPods(flags) {
		return nil, cobra.ShellCompDirectiveNoFileComp
	}
	ctx, cancel := context.WithTimeout(cmd.Context(), completionTimeout)
	defer cancel()
	all, _ := call[inspect.SubjectList](ctx, d, http.MethodGet, "subjects", nil) // with no daemon, there is nothing to offer
	for _, s := range all.Subjects {
		if strings.HasPrefix(s.UID, typed) && isPlainWord(s.UID) {
			uids = append(uids, cobra.CompletionWithDesc(s.UID, plainOrNothing(s.Name)))
		}
	}
	return uids, cobra.ShellCompDirectiveNoFileComp
}

// isPlainWord is false of a text that a shell might act on. Some completion scripts expand what they are given.
func isPlainWord(text string) bool {
	const plain = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_."
	return strings.Trim(text, plain) == ""
}

func plainOrNothing(text string) string {
	if isPlainWord(text) {
		return text
	}
	return ""
}
