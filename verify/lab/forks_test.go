package lab_test

import (
	"context"
	"net"
	"os/exec"
	"path/filepath"
	"sync"
	"testing"

	"fastlet-egress/verify/lab"
)

func TestForksKeepNoPortAndNoScriptBusy(t *testing.T) {
	script := filepath.Join(t.TempDir(), "script")
	ctx, stop := context.WithCancel(t.Context())
	var forker sync.WaitGroup
	defer forker.Wait()
	defer stop()
	forker.Go(func() {
		for ctx.Err() == nil {
			_ = exec.Command("true").Run() // only the fork matters
		}
	})

	for range 20 {
		if err := lab.WriteExecutable(script, "#!/bin/sh\n"); err != nil {
			t.Fatal(err)
		}
		if err := exec.Command(script).Run(); err != nil {
			t.Fatal(err)
		}
		for range 20 {
			lab.WithoutForks(func() {
				socket, err := net.ListenPacket("udp4", "127.0.0.1:4321")
				if err != nil {
					t.Fatal(err)
				}
				socket.Close()
			})
		}
	}
}
