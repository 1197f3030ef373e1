package sidecar

import (
	"net"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"fastlet-egress/nft"
	"fastlet-egress/verify/lab"
)

// A sidecar that watches a ConfigMap has only the closed table while it asks the API server.
func TestTheClosedTableLetsOurOwnHTTPSOut(t *testing.T) {
	t.Parallel()
	s := newSidecar(t)
	s.Pod.Passes(lab.Web, 443)
	s.Egress.Launch(lab.Settings{"MODE": modeNFT, "BLOCK_DOH_443": "true", "MAX_RULES": "many"})
	if s.Egress.Wait() == 0 {
		t.Fatal("the start was to fail, and leave the closed table")
	}

	marked := &net.Dialer{Timeout: lab.Patience, Control: func(_, _ string, socket syscall.RawConn) (err error) {
		_ = socket.Control(func(fd uintptr) { err = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_MARK, nft.OwnMark) })
		return err
	}}
	conn, err := s.Pod.DialWith(t.Context(), marked, "tcp", lab.HostPort(lab.Web, 443))
	must(t, err)
	conn.Close()
	s.Pod.Dropped(lab.Web, 443)
}
