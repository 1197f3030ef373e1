package e2e

import (
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"fastlet-egress/verify/lab"
)

// startWithOutput runs the daemon with its standard output and error on a file of the test's choice.
func startWithOutput(t *testing.T, l *lab.Lab, output *os.File) *exec.Cmd {
	cmd := exec.CommandContext(t.Context(), lab.Binary)
	cmd.Stdout, cmd.Stderr, cmd.Env = output, output, l.Pod.Environ()
	for name, value := range l.Egress.Settings {
		cmd.Env = append(cmd.Env, "OPENSANDBOX_EGRESS_"+name+"="+value)
	}
	noError(t, l.Pod.Start(cmd))
	t.Cleanup(func() { _ = cmd.Wait() })
	l.Eventually("egress is healthy", func() bool { return l.API.Get("/healthz").Status == http.StatusOK })
	return cmd
}

func TestNothingWaitsForTheLogsReader(t *testing.T) {
	t.Parallel()
	for _, reader := range []string{"stalled", "gone"} {
		t.Run(reader, func(t *testing.T) {
			t.Parallel()
			l := lab.New(t)
			addNames(l)
			readEnd, writeEnd, err := os.Pipe()
			noError(t, err)
			defer readEnd.Close()
			defer writeEnd.Close()
			// The pipe is full before the first line.
			size, err := unix.FcntlInt(writeEnd.Fd(), unix.F_GETPIPE_SZ, 0)
			noError(t, err)
			_, err = fmt.Fprint(writeEnd, strings.Repeat("x", size))
			noError(t, err)
			if reader == "gone" {
				readEnd.Close()
			}

			cmd := startWithOutput(t, l, writeEnd)
			box := l.Sandbox("a").Activate(lab.DefaultDeny(lab.Allow("a.test")))
			box.Resolves("a.test", lab.Web)
			box.Passes(lab.Web, 443)
			l.Nft("delete", "table", "inet", lab.Table)
			l.Eventually("the drift is repaired", func() bool {
				return l.Metric("egress_nftables_rebuilds_total") > 0 && box.TCP(lab.Other, 443) == lab.Dropped
			})
			if reader == "gone" && l.Metric("egress_log_lines_dropped_total") == 0 {
				t.Error("no lost line is counted")
			}

			noError(t, cmd.Process.Signal(syscall.SIGTERM))
			defer time.AfterFunc(lab.Patience, func() { _ = cmd.Process.Kill() }).Stop()
			noError(t, cmd.Wait())
		})
	}
}
