package operate

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/netip"
	"syscall"
	"testing"
	"time"

	"fastlet-egress/verify/lab"
)

type flowRecord struct {
	Subject, Name, Address, Protocol string
	Port                             int
	Flows, Sent, Received            int
}

// echoed sends so many bytes, and reads them back.
func (op operator) echoed(conn net.Conn, size int) {
	op.t.Helper()
	_ = conn.SetDeadline(time.Now().Add(lab.Patience)) // a failure shows below
	go func() { _, _ = conn.Write(make([]byte, size)) }()
	if _, err := io.CopyN(io.Discard, conn, int64(size)); err != nil {
		op.t.Fatal(err)
	}
}

// counted stops the test unless a subject has one record for an address, with so many flows. Its
// bytes each way must be at least size, and may be a third more, for headers and retransmissions.
func (op operator) counted(uid, address string, flows, size int) flowRecord {
	op.t.Helper()
	records := jsonLines[flowRecord](op, "flows --subject "+uid+" --to "+address)
	about := func(bytes int) bool { return size <= bytes && bytes < size+size/3 }
	if len(records) != 1 || records[0].Flows != flows || !about(records[0].Sent) || !about(records[0].Received) {
		op.t.Fatalf("%s to %s: got %+v, want %d flows and about %d bytes each way", uid, address, records, flows, size)
	}
	return records[0]
}

const mebibyte = 1 << 20

func TestFlowsInTheKernelAreCountedOnce(t *testing.T) {
	op := newOperator(t)
	op.ConfigMap.Publish(lab.Rules{"flow.log": "true\n"})
	op.Egress.Capabilities = lab.NetAdminOnly
	op.Egress.Start()
	box := op.Sandbox("a").Activate(lab.DefaultAllow(lab.Deny(lab.Web2)))

	box.Resolves("web.test", lab.Web)
	long := box.Open("tcp", lab.Web, 8080)
	op.echoed(long, mebibyte)
	if record := op.counted("a", lab.Web, 1, mebibyte); record.Name != "web.test" || record.Port != 8080 || record.Protocol != "tcp" {
		t.Errorf("the record is %+v", record)
	}
	op.World.Zone.Add("later.test", lab.Web)
	box.Resolves("later.test", lab.Web)
	op.echoed(long, mebibyte)
	op.counted("a", lab.Web, 1, 2*mebibyte)
	op.Egress.WaitLog(`"egress.flow"`, `"target.host":"web.test"`, `"bytes.sent":`)

	box.Dropped(lab.Web2, 443)
	if records := jsonLines[flowRecord](op, "flows --to "+lab.Web2); len(records) > 0 {
		t.Errorf("a denied flow has a record: %+v", records)
	}

	// The next process counts what passed while there was none, and nothing twice.
	op.Egress.Stop()
	op.echoed(long, mebibyte)
	op.Egress.Start()
	op.counted("a", lab.Web, 1, mebibyte)

	// A slot's next tenant gets none of the last one's bytes.
	op.echoed(box.Open("tcp", lab.Other, 8080), mebibyte)
	box.RemoveBinding().OK()
	next := box.Reset("b").Activate(lab.DefaultAllow())
	op.echoed(next.Open("tcp", lab.Other, 8080), 2*mebibyte)
	op.counted("a", lab.Other, 1, mebibyte)
	op.counted("b", lab.Other, 1, 2*mebibyte)
}

// This test is not parallel, because all labs see the mount.
func TestBytesAreCountedWithAReadOnlyProcSys(t *testing.T) {
	op := operator{Lab: lab.New(t), t: t}
	box := op.Sandbox("a")
	op.Pod.Sysctl("net/netfilter/nf_conntrack_acct", "0")
	if err := syscall.Mount("/proc/sys", "/proc/sys", "", syscall.MS_BIND, ""); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if err := syscall.Unmount("/proc/sys", syscall.MNT_DETACH); err != nil {
			t.Error(err)
		}
	})
	const readOnly = syscall.MS_REMOUNT | syscall.MS_BIND | syscall.MS_RDONLY | syscall.MS_NOSUID | syscall.MS_NODEV | syscall.MS_NOEXEC
	if err := syscall.Mount("", "/proc/sys", "", readOnly, ""); err != nil {
		t.Fatal(err)
	}
	if op.Pod.Run("sh", "-c", "echo 1 >/proc/sys/net/netfilter/nf_conntrack_acct").Status == 0 {
		t.Fatal("/proc/sys can still be written")
	}

	op.Egress.Capabilities = lab.NetAdminOnly
	op.Egress.Start()
	op.echoed(box.Activate(lab.DefaultAllow()).Open("tcp", lab.Web, 8080), mebibyte)
	op.counted("a", lab.Web, 1, mebibyte)
}

func TestASandboxCannotHideAFlow(t *testing.T) {
	op := newOperator(t)
	op.Egress.Start()
	box := op.Sandbox("a").Activate(lab.DefaultAllow())

	// A new connection on the same ports takes the place of the last one's conntrack entry.
	const rounds = 3
	sameSource := &net.Dialer{LocalAddr: &net.TCPAddr{Port: 40000}, Control: func(_, _ string, socket syscall.RawConn) (err error) {
		_ = socket.Control(func(fd uintptr) { err = syscall.SetsockoptInt(int(fd), syscall.SOL_SOCKET, syscall.SO_REUSEADDR, 1) })
		return err
	}}
	for range rounds {
		lab.WithoutForks(func() {
			conn, err := box.DialWith(context.Background(), sameSource, "tcp", lab.HostPort(lab.Other, 8080))
			if err != nil {
				t.Fatal(err)
			}
			op.echoed(conn, mebibyte)
			_ = conn.(*net.TCPConn).SetLinger(0) // otherwise the next dial fails
			conn.Close()
		})
	}
	// A SYN that is answered with a reset leaves conntrack at once.
	const closedPort = 9
	box.Refused(lab.Web2, closedPort)
	op.soonSays("flows --json --to "+lab.Web2, fmt.Sprintf(`"port":%d`, closedPort))
	op.counted("a", lab.Other, rounds, rounds*mebibyte)

	// More targets than a history holds, before and after an upload.
	noise := func(port uint16) {
		socket := box.ListenUDP(":0")
		for i := range 3000 {
			to := netip.AddrPortFrom(netip.MustParseAddr(lab.Web2), port+uint16(i))
			_, _ = socket.WriteToUDPAddrPort([]byte("noise"), to) // a loss shows below
		}
	}
	noise(10000)
	op.echoed(box.Open("tcp", lab.Web, 8080), 20000)
	noise(20000)
	op.counted("a", lab.Web, 1, 20000)
	if op.Metric("egress_flow_records_evicted_total") == 0 {
		t.Error("the noise did not fill the history")
	}
}
