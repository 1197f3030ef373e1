package dns

import (
	"context"
	"net"
	"net/netip"
	"syscall"
	"testing"
	"time"

	"github.com/miekg/dns"
	"golang.org/x/sys/unix"

	"fastlet-egress/internal/budget"
	"fastlet-egress/internal/policy"
	"fastlet-egress/internal/resolver/resolvertest"
)

func smallAccount() *budget.Account { return budget.New(64*budget.MiB, nil).Account(budget.Lookups) }

func TestLargeAnswersThatWaitAreCharged(t *testing.T) {
	subjects, committed := newSubjects(), make(chan struct{})
	subjects.onAdmit = func(ctx context.Context, verdict *policy.Lookup) error {
		if verdict.Reason == policy.ReasonRule { // picky
			select {
			case <-committed:
			case <-ctx.Done():
			}
		}
		return nil
	}
	r := start(t, setup{subjects: subjects, Config: Config{Memory: smallAccount(), AdmitTimeout: time.Hour}})
	quiet := r.dial("tcp", open)
	quiet.exchange(question("many500.test", dns.TypeA))
	greedy := r.dial("udp", picky)
	for range 60 {
		greedy.post("many500.test")
	}
	if got := brief(unpack(t, greedy.receive())); got != servfail || r.metric("egress_dns_turned_away_total", "large_answers") == 0 {
		t.Errorf("the first reply is %q", got)
	}
	if got := len(quiet.exchange(question("many500.test", dns.TypeA)).Answer); got != 500 {
		t.Errorf("another subject got %d addresses", got)
	}
	close(committed)
	resolvertest.Eventually(t, "all is given back", func() bool { return r.largeAnswers.InUse() == 0 })
}

func TestUnreadRepliesStayWithinTheQuota(t *testing.T) {
	r := start(t, setup{Config: Config{TransferTimeout: 500 * time.Millisecond}})
	r.dial("udp", picky).exchange(question("many500.test", dns.TypeA))
	dialer := net.Dialer{LocalAddr: &net.TCPAddr{IP: picky.AsSlice()}, Control: func(_, _ string, raw syscall.RawConn) error {
		return raw.Control(func(fd uintptr) { _ = setReceiveBuffer(int(fd), 1) })
	}}
	dialled, err := dialer.Dial("tcp", r.Addrs()[0].String())
	if err != nil {
		t.Fatal(err)
	}
	defer dialled.Close()
	tcp, conn := dialled.(*net.TCPConn), client{&dns.Conn{Conn: dialled}, t}
	conn.expect("bad.test", dns.TypeA, denied)
	// More than the client's window takes, and less than would make the server's write wait.
	conn.post("many500.test")
	_ = tcp.CloseWrite()
	resolvertest.Eventually(t, "the connection is given up", func() bool { return r.connections.InUse() == 0 })
	raw, _ := tcp.SyscallConn()
	resolvertest.Eventually(t, "nothing is left in the kernel", func() (closed bool) {
		_ = raw.Control(func(fd uintptr) {
			info, err := unix.GetsockoptTCPInfo(int(fd), unix.IPPROTO_TCP, unix.TCP_INFO)
			closed = err == nil && info.State == unix.BPF_TCP_CLOSE
		})
		return closed
	})
}

func TestBacklogsThatTheBudgetCannotPayForAreShortened(t *testing.T) {
	memory := smallAccount()
	r := listen(t, setup{Config: Config{Addrs: []netip.AddrPort{wildcard}, Memory: memory}})
	const flooders = 10
	queues := r.udp.fds[1 : 1+flooders]
	shortened := func() (count int) {
		for _, fd := range queues {
			if memoryInfo(fd)[unix.SK_MEMINFO_RCVBUF] == 2*shortQueueBuffer {
				count++
			}
		}
		return count
	}
	for i, fd := range queues {
		conn := r.dial("udp", netip.AddrFrom4([4]byte{127, 0, 1, byte(1 + i)}))
		for range 300 {
			conn.post("a.test")
		}
		resolvertest.Eventually(t, "the queue is long", func() bool { return memoryInfo(fd)[unix.SK_MEMINFO_RMEM_ALLOC] > 2*shortQueueBuffer })
		r.backlogs.noteFullBatch(fd)
	}
	if paid := flooders - shortened(); paid == 0 || paid == flooders || memory.Held() != longBacklogCost.Times(paid).Total() {
		t.Errorf("%d queues keep their size, for %v", paid, memory.Held())
	}
	r.serve()
	resolvertest.Eventually(t, "the backlogs are over", func() bool { return shortened() == 0 && memory.Held() == 0 })
}
