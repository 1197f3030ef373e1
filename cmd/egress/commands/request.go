package commands

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"net/http"
	"strings"

	"github.com/spf13/cobra"
)

const requestCommandName = "request"

// requestCommand is the end of a podTransport that runs in the pod. It takes no flags,
// because an older egress would complain of those, and not that it lacks the command.
func requestCommand() *cobra.Command {
	return &cobra.Command{
		Use:    requestCommandName + " METHOD PATH [HEADER...]",
		Short:  "Pass an HTTP request to the daemon and print its reply; --pool runs this in each pod",
		Hidden: true,
		Args:   cobra.MinimumNArgs(2),
		RunE: func(cmd *cobra.Command, args []string) error {
			d, err := localDaemon("", "")
			if err != nil {
				return err
			}
			lines := append([]string{args[0] + " " + args[1] + " HTTP/1.1"}, args[2:]...)
			head := strings.NewReader(strings.Join(lines, "\r\n") + "\r\n\r\n")
			r, err := http.ReadRequest(bufio.NewReader(io.MultiReader(head, cmd.InOrStdin())))
			if err != nil {
				return fmt.Errorf("reading the request: %w", err)
			}
			return d.pass(cmd.Context(), r, cmd.OutOrStdout())
		},
	}
}

// pass sends a request that has been read to the daemon, and writes the reply. The reply is
// streamed, since this process counts against the container's memory limit.
func (d *daemon) pass(ctx context.Context, r *http.Request, to io.Writer) error {
	ctx, cancel := context.WithTimeout(ctx, d.timeout)
	defer cancel()
	r.URL.Scheme, r.URL.Host, r.Host, r.RequestURI = "http", d.host, d.host, ""
	reply, err := d.transport.RoundTrip(r.WithContext(ctx))
	if err != nil {
		reply = newReply(http.StatusServiceUnavailable, []byte(err.Error()))
	}
	defer reply.Body.Close()
	buffered := bufio.NewWriter(to)
	if err := reply.Write(buffered); err != nil {
		return err
	}
	return buffered.Flush()
}
