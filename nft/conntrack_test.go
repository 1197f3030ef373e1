package nft_test

import (
	"net"
	"net/netip"
	"syscall"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	"github.com/vishvananda/netlink"

	"fastlet-egress/internal/policy"
	"fastlet-egress/nft"
	"fastlet-egress/verify/lab"
)

// sweep carries out judge on a sandbox's flows, and returns them as they were.
func (r *rig) sweep(box *lab.Sandbox, judge func(nft.Flow) nft.FlowEdit) map[nft.Flow]int {
	r.t.Helper()
	seen := map[nft.Flow]int{}
	r.must(r.Pod.Do(func() error {
		conntrack, err := nft.OpenConntrack(nil)
		if err != nil {
			return err
		}
		defer conntrack.Close()
		return conntrack.Sweep(func(flow nft.Flow) nft.FlowEdit {
			if flow.Source != addr(box.IP) {
				return nft.FlowEdit{}
			}
			flow.ID, flow.Protocol, flow.Counters, flow.Over = 0, 0, nft.Counters{}, false // these are for the collector
			seen[flow]++
			return judge(flow)
		})
	}))
	return seen
}

func spare(nft.Flow) nft.FlowEdit { return nft.FlowEdit{} }

func TestSweepShowsAndEditsFlows(t *testing.T) {
	const theirBits = 0x1234
	r := newRig(t)
	box := r.Sandbox("a")
	r.commit(put(subject(box, lab.DefaultAllow(), 7)))
	r.Nft("add table ip other; add chain ip other marks { type filter hook prerouting priority -150; }; add rule ip other marks ct state new ct mark set 0x1234")
	r.Pod.ServeEcho(int(r.cfg.DNSPort))
	ended := box.Open("tcp", lab.Web, 443)
	for _, flow := range []*lab.Flow{ended, box.Open("tcp", lab.Web2, 80)} {
		// A delayed acknowledgement would have the flow stamped again behind the sweep.
		raw, err := flow.Conn.(*net.TCPConn).SyscallConn()
		r.must(err)
		r.must(raw.Control(func(fd uintptr) { err = syscall.SetsockoptInt(int(fd), syscall.IPPROTO_TCP, syscall.TCP_QUICKACK, 1) }))
		r.must(err)
	}
	box.Open("udp", lab.Other, lab.UDPPort)
	box.Open("udp", lab.Gateway, 53)

	flow := func(to string, tcp bool, port uint16, generation nft.Generation) nft.Flow {
		return nft.Flow{Source: addr(box.IP), To: policy.Flow{Addr: addr(to), TCP: tcp, Port: port}, Generation: generation, Live: tcp}
	}
	lookup := flow(lab.Gateway, false, 53, 0)
	lookup.RedirectPort = r.cfg.DNSPort
	expect := func(got map[nft.Flow]int, flows ...nft.Flow) {
		t.Helper()
		want := map[nft.Flow]int{}
		for _, f := range flows {
			want[f]++
		}
		if diff := cmp.Diff(want, got, cmpopts.EquateComparable(netip.Addr{})); diff != "" {
			t.Error(diff)
		}
	}
	fates := map[netip.Addr]nft.FlowEdit{addr(lab.Web): {End: true}, addr(lab.Web2): {SetGeneration: 0xfffe}, addr(lab.Other): {ClearGeneration: true}}
	expect(r.sweep(box, func(f nft.Flow) nft.FlowEdit { return fates[f.To.Addr] }),
		flow(lab.Web, true, 443, 7), flow(lab.Web2, true, 80, 7), flow(lab.Other, false, lab.UDPPort, 7), lookup)
	expect(r.sweep(box, spare), flow(lab.Web2, true, 80, 0xfffe), flow(lab.Other, false, lab.UDPPort, 0), lookup)
	ended.Ended() // although the policy allows it, it cannot start again without a SYN

	r.must(r.Pod.Do(func() error {
		entries, err := netlink.ConntrackTableList(netlink.ConntrackTable, netlink.FAMILY_V4)
		for _, entry := range entries {
			if entry.Forward.SrcIP.String() == box.IP && entry.Mark&0xffff != theirBits {
				t.Errorf("the lower half of a mark has changed: %v", entry)
			}
		}
		return err
	}))
}

func TestSweepOfManyFlowsSomeOfWhichEndMeanwhile(t *testing.T) {
	const count = 500
	r := newRig(t)
	box := r.Sandbox("a")
	r.commit(put(subject(box, lab.DefaultAllow(), 1)))
	r.passes(box, lab.Web)
	socket := box.ListenUDP(":0")
	for n := range count - 1 {
		_, err := socket.WriteToUDP(nil, &net.UDPAddr{IP: nth(n).AsSlice(), Port: lab.UDPPort})
		r.must(err)
	}
	r.Eventually("conntrack has every flow", func() bool { return len(r.sweep(box, spare)) == count })

	shown := 0
	r.sweep(box, func(nft.Flow) nft.FlowEdit {
		if shown++; shown == count {
			r.sweep(box, func(f nft.Flow) nft.FlowEdit { return nft.FlowEdit{End: f.To.Addr.As4()[3]%4 == 0} })
		}
		return nft.FlowEdit{End: true}
	})
	if left := r.sweep(box, spare); len(left) > 0 {
		t.Errorf("%d of %d flows are left", len(left), count)
	}
}
