package commands

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"time"

	"github.com/spf13/cobra"
)

const requestCommandName = "request"

// requestCommand is the end of a podTransport that runs in the pod. It takes no flags,
// because an older egress would complain of those, and not that it lacks the command.
func requestCommand() *cobra.Command {
	return &cobra.Command{
		Use:    requestCommandName + " [METHOD PATH [HEADER...]]",
		Short:  "Pass an HTTP request to the daemon and print its reply; --pool runs this in each pod",
		Hidden: true,
		Long: `Pass an HTTP request to the daemon, with standard input as its body, and print the reply.
With no arguments, pass each request that comes on standard input.`,
		RunE: func(cmd *cobra.Command, args []string) error {
			d, err := localDaemon("", "")
			switch {
			case err != nil:
				return err
			case len(args) == 0:
				return d.passAll(cmd.Context(), cmd.InOrStdin(), cmd.OutOrStdout())
			case len(args) == 1:
				return fmt.Errorf("usage: %s", cmd.UseLine())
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

// passAll passes requests until its input ends. Nothing kills a process in a pod when its
// kubectl goes, so it also ends when no request has come for a while.
func (d *daemon) passAll(ctx context.Context, from io.Reader, to io.Writer) error {
	const idleTimeout = time.Minute
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	idle := time.AfterFunc(idleTimeout, cancel)
	defer idle.Stop()
	ended := make(chan error, 1)
	go func() { // a read of standard input cannot be interrupted, so this may last until the process exits
		for requests := bufio.NewReader(from); ; idle.Reset(idleTimeout) {
			r, err := http.ReadRequest(requests)
			if err == nil {
				err = d.pass(ctx, r, to)
			}
			if err != nil {
				ended <- err
				return
			}
		}
	}()
	select {
	case <-ctx.Done():
		return nil
	case err := <-ended:
		if errors.Is(err, io.EOF) {
			return nil
		}
		return err
	}
}

// pass sends a request that has been read to the daemon, and writes the reply. The reply is
// streamed, since this process counts against the container's memory limit.
func (d *daemon) pass(ctx context.Context, r *http.Request, to io.Writer) error {
	ctx, cancel := context.WithTimeout(ctx, d.timeout)
	defer cancel()
	r.URL.Scheme = "http"
	r.URL.Host, r.Host = d.host, d.host
	r.RequestURI = "" // a client's request must not have one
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
