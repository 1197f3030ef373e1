package resolver

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/miekg/dns"
	"golang.org/x/sys/unix"

	"fastlet-egress/internal/policy"
	"fastlet-egress/internal/resolver/resolvertest"
)

func TestUpstreamQueries(t *testing.T) {
	upstream := resolvertest.Start(t, gives("192.0.2.1"))
	r := newRig(t, Config{}, upstream)
	for i := range 20 {
		r.must(Query{Name: policy.Name(fmt.Sprintf("n%d.test", i)), Type: dns.TypeA, DNSSECOK: i&1 != 0, CheckingDisabled: i&2 != 0})
	}
	ids, ports := map[uint16]bool{}, map[uint16]bool{}
	for i, q := range upstream.Queries() {
		ids[q.Id], ports[q.From.Port()] = true, true
		opt := q.IsEdns0()
		if !q.RecursionDesired || opt.UDPSize() != 1232 || len(opt.Option) > 0 || opt.Do() != (i&1 != 0) || q.CheckingDisabled != (i&2 != 0) {
			t.Errorf("query %d is %v", i, q.Msg)
		}
	}
	if len(ids) < 15 || len(ports) < 15 {
		t.Errorf("20 queries had %d ids and %d ports", len(ids), len(ports))
	}
}

func TestStrayDatagramsDoNotEndTheWait(t *testing.T) {
	r := newRig(t, Config{}, resolvertest.Start(t, func(q resolvertest.Query) *dns.Msg {
		for _, spoil := range []func(*dns.Msg){
			func(m *dns.Msg) { m.Id++ },
			func(m *dns.Msg) { m.Response = false },
			func(m *dns.Msg) { m.Opcode = dns.OpcodeNotify },
			func(m *dns.Msg) { m.Question = nil },
			func(m *dns.Msg) { m.Question = append(m.Question, m.Question...) },
			func(m *dns.Msg) { m.Question[0].Name = "b.test." },
			func(m *dns.Msg) { m.Question[0].Qtype = dns.TypeMX },
			func(m *dns.Msg) { m.Question[0].Qclass = dns.ClassCHAOS },
		} {
			forged := gives("192.0.2.66")(q)
			spoil(forged)
			_ = q.Writer.WriteMsg(forged)
		}
		packet, _ := gives("192.0.2.66")(q).Pack()
		for length := range packet {
			_, _ = q.Writer.Write(packet[:length])
			time.Sleep(time.Millisecond) // the socket's buffer holds only a few
		}
		reply := gives("192.0.2.1")(q)
		reply.Question[0].Name = "A.Test."
		return reply
	}))
	r.expect("a.test", "192.0.2.1")
}

func TestTruncationLeadsToTCP(t *testing.T) {
	var records []string
	for i := range 400 {
		records = append(records, fmt.Sprintf("a.test. 60 A 198.18.%d.%d", i>>8, i&255))
	}
	for name, overUDP := range map[string]func(packet []byte) []byte{
		"between records": nil,
		"within a record": func(packet []byte) []byte { packet[2] |= 0x02; return packet[:510] },
		"oversized":       func(packet []byte) []byte { return packet },
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, Config{}, resolvertest.Start(t, func(q resolvertest.Query) *dns.Msg {
				reply := q.Reply(dns.RcodeSuccess, records...)
				if q.TCP || overUDP == nil {
					return reply
				}
				packet, _ := reply.Pack()
				_, _ = q.Writer.Write(overUDP(packet))
				return nil
			}))
			if got := len(r.must(queryA("a.test")).Addrs); got != len(records) {
				t.Errorf("got %d addresses", got)
			}
		})
	}
}

func TestLostDatagramsCostNoLookup(t *testing.T) {
	t.Parallel()
	const timeout = 6 * time.Second
	for name, answers := range map[string]func(q resolvertest.Query, nth int32) bool{
		"the first is lost": func(q resolvertest.Query, nth int32) bool { return !q.TCP && nth > 1 },
		"only TCP works":    func(q resolvertest.Query, _ int32) bool { return q.TCP },
		"a slow server takes no TCP": func(q resolvertest.Query, nth int32) bool {
			if q.TCP {
				q.Writer.Close()
			} else if nth == 1 {
				time.Sleep(timeout * 6 / 10)
			}
			return nth == 1
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			var queries atomic.Int32
			r := newRig(t, Config{Timeout: timeout}, resolvertest.Start(t, func(q resolvertest.Query) *dns.Msg {
				if !answers(q, queries.Add(1)) {
					return nil
				}
				return gives("192.0.2.1")(q)
			}))
			r.expect("a.test", "192.0.2.1")
		})
	}
}

func TestFormatErrorLeadsToAQueryWithoutEDNS(t *testing.T) {
	r := newRig(t, Config{}, resolvertest.Start(t, func(q resolvertest.Query) *dns.Msg {
		if q.IsEdns0() != nil {
			return &dns.Msg{MsgHdr: dns.MsgHdr{Id: q.Id, Response: true, Rcode: dns.RcodeFormatError}}
		}
		return gives("192.0.2.1")(q)
	}))
	r.expect("a.test", "192.0.2.1")
}

func TestFailover(t *testing.T) {
	for name, c := range map[string]struct {
		first  resolvertest.Handler
		reason string // if the first is alone; empty if its answer is final
	}{
		"NXDOMAIN": {replies(dns.RcodeNameError), ""},
		"no data":  {replies(dns.RcodeSuccess), ""},
		"SERVFAIL": {replies(dns.RcodeServerFailure), "rcode"},
		"REFUSED":  {replies(dns.RcodeRefused), "rcode"},
		"FORMERR":  {replies(dns.RcodeFormatError), "rcode"},
		"a referral": {func(q resolvertest.Query) *dns.Msg {
			reply := q.Reply(dns.RcodeSuccess)
			reply.Ns = []dns.RR{resolvertest.Record("test. 60 NS ns.test.")}
			return reply
		}, "rcode"},
		"an extended rcode": {func(q resolvertest.Query) *dns.Msg {
			return q.Reply(dns.RcodeBadVers, "a.test. 60 A 192.0.2.1").SetEdns0(512, false)
		}, "rcode"},
		"a loop": {replies(dns.RcodeSuccess, "a.test. 60 CNAME a.test."), "upstream_error"},
		"TCP hangs up": {func(q resolvertest.Query) *dns.Msg {
			if q.TCP {
				q.Writer.Close()
				return nil
			}
			reply := q.Reply(dns.RcodeSuccess)
			reply.Truncated = true
			return reply
		}, "empty_response"},
	} {
		t.Run(name, func(t *testing.T) {
			first := resolvertest.Start(t, c.first)
			r := newRig(t, Config{}, first, resolvertest.Start(t, gives("192.0.2.2")))
			if c.reason == "" {
				r.expect("a.test", "")
				return
			}
			r.expect("a.test", "192.0.2.2")

			alone := newRig(t, Config{}, first)
			if _, err := alone.Resolve(t.Context(), queryA("a.test")); err == nil || !strings.Contains(err.Error(), first.Addr.String()) {
				t.Errorf("got %v, want an error that names the server", err)
			}
			if alone.metric("egress_dns_query_failed_total", c.reason) != 1 {
				t.Errorf("not counted as %s", c.reason)
			}
		})
	}
}

// flaky starts a server that is silent while the flag is false.
func flaky(t *testing.T, addr string) (*resolvertest.Upstream, *atomic.Bool) {
	up := new(atomic.Bool)
	return resolvertest.Start(t, func(q resolvertest.Query) *dns.Msg {
		if !up.Load() {
			return nil
		}
		return gives(addr)(q)
	}), up
}

func TestAServerThatTimedOutIsTriedLast(t *testing.T) {
	t.Parallel()
	first, up := flaky(t, "192.0.2.1")
	r := newRig(t, Config{Timeout: shortTimeout}, first, resolvertest.Start(t, gives("192.0.2.2")))
	r.expect("a.test", "192.0.2.2")
	up.Store(true)
	r.expect("b.test", "192.0.2.2")
	r.clock.Advance(demotion)
	r.expect("c.test", "192.0.2.1")
}

func (r rig) runProbes() (stop func()) {
	ctx, cancel := context.WithCancel(r.t.Context())
	done := make(chan error)
	go func() { done <- r.Run(ctx) }()
	return func() {
		cancel()
		if err := <-done; err != nil {
			r.t.Error(err)
		}
	}
}

func (r rig) awaitHealth(u *resolvertest.Upstream, want float64) {
	resolvertest.Eventually(r.t, "a probe notices", func() bool { return r.metric("egress_dns_upstream_up", u.Addr.String()) == want })
}

func TestSilentServersAreSkippedUntilAProbeIsAnswered(t *testing.T) {
	t.Parallel()
	first, up := flaky(t, "192.0.2.1")
	r := newRig(t, Config{Timeout: shortTimeout, ProbeInterval: 20 * time.Millisecond}, first, resolvertest.Start(t, replies(dns.RcodeRefused)))
	defer r.runProbes()()
	r.awaitHealth(first, 0)
	if _, err := r.Resolve(t.Context(), queryA("a.test")); !errors.Is(err, errRcode) || errors.Is(err, errTimeout) {
		t.Errorf("got %v, want the second server's refusal alone", err)
	}
	if probe := first.Queries()[0].Question[0]; probe.Name != "." || probe.Qtype != dns.TypeNS {
		t.Errorf("the probe is %v", probe)
	}
	up.Store(true)
	r.awaitHealth(first, 1)
	r.expect("a.test", "192.0.2.1")
}

func TestAllAreTriedWhenAllAreSilent(t *testing.T) {
	t.Parallel()
	first := resolvertest.Start(t, silent)
	second, up := flaky(t, "192.0.2.2")
	r := newRig(t, Config{Timeout: shortTimeout, ProbeName: "probe.test", ProbeInterval: time.Hour}, first, second)
	defer r.runProbes()()
	r.awaitHealth(first, 0)
	r.awaitHealth(second, 0)
	up.Store(true)
	r.expect("a.test", "192.0.2.2")
	if probe := first.Queries()[0].Question[0]; probe.Name != "probe.test." || probe.Qtype != dns.TypeA {
		t.Errorf("the probe is %v", probe)
	}
}

func TestMark(t *testing.T) {
	upstream := resolvertest.Start(t, silent)
	for want, unmarked := range map[int][]netip.Addr{7: nil, 0: {upstream.Addr.Addr()}} {
		r := newRig(t, Config{Mark: 7, Unmarked: unmarked}, upstream)
		conn, err := r.dialer(upstream.Addr).Dial("udp", upstream.Addr.String())
		if want != 0 && errors.Is(err, unix.EPERM) {
			continue // Without NET_ADMIN, failing is right: the query must not leave unmarked.
		}
		if err != nil {
			t.Fatal(err)
		}
		raw, _ := conn.(*net.UDPConn).SyscallConn()
		_ = raw.Control(func(fd uintptr) {
			if got, err := unix.GetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_MARK); err != nil || got != want {
				t.Errorf("mark %d, %v; want %d", got, err, want)
			}
		})
		conn.Close()
	}
}
