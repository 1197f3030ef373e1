package enforce_test

import (
	"fmt"
	"net"
	"net/netip"
	"slices"
	"testing"
	"time"

	"fastlet-egress/nft"
	"fastlet-egress/verify/lab"
)

var echoAtFirst = netip.AddrPortFrom(netip.MustParseAddr(first), lab.UDPPort)

// send writes a datagram to the echo port of the first host.
func (r *rig) send(socket *net.UDPConn, text string) {
	r.t.Helper()
	_, err := socket.WriteToUDPAddrPort([]byte(text), echoAtFirst)
	r.must(err)
}

func (r *rig) expectNext(socket *net.UDPConn, want string) {
	r.t.Helper()
	r.must(socket.SetReadDeadline(time.Now().Add(lab.Patience)))
	got := make([]byte, 100)
	n, err := socket.Read(got)
	r.must(err)
	r.expect(string(got[:n]) == want, fmt.Sprintf("the next datagram is %q, not %q", want, got[:n]))
}

// echo shows that a socket's flow works, and returns the flow as the host sees it.
func (r *rig) echo(socket *net.UDPConn, text string) lab.Arrival {
	r.t.Helper()
	r.send(socket, text)
	r.expectNext(socket, text)
	arrivals := r.World.Datagrams(first)
	return arrivals[len(arrivals)-1]
}

// entriesOf returns a slot's conntrack entries, whichever tenant made them.
func (r *rig) entriesOf(box *lab.Sandbox) (entries []nft.Flow) {
	r.t.Helper()
	r.eachFlow(func(flow nft.Flow) {
		if flow.Source.String() == box.IP {
			entries = append(entries, flow)
		}
	})
	return entries
}

// Clones of one snapshot use the same ports, so every tenant here sends from the same socket.
// Conntrack cannot be swept meanwhile, so the entries of all earlier tenants are still there.
func TestNextTenantIsKeptApartFromUnpurgedFlows(t *testing.T) {
	t.Parallel()
	for dialect, input := range map[string]string{"rules": only(first), "allow_out": fmt.Sprintf(`{"allow_out":[%q]}`, first)} {
		t.Run(dialect, func(t *testing.T) {
			r := newRig(t)
			box := r.create(r.Sandbox("tenant0"), input)
			socket := box.ListenUDP(box.IP + ":5000")
			flows := []lab.Arrival{r.echo(socket, "first")}
			stream := box.Open("tcp", first, 443)
			r.faults.inject(noSweep)

			for tenant := 1; tenant <= 2; tenant++ {
				box = r.create(box.Reset(fmt.Sprint("tenant", tenant)), input) // a takeover
				own := r.echo(socket, "own")
				for _, earlier := range flows {
					before := r.denials()
					r.World.Push(earlier, "for an earlier tenant")
					r.Eventually("the datagram is dropped", func() bool { return r.denials() > before })
				}
				r.World.Push(own, "for this tenant")
				r.expectNext(socket, "for this tenant")
				flows = append(flows, own)
			}
			stream.Ended()
			stream = box.Open("tcp", first, 443)

			zone := nft.Zone(r.enforcer.View().Subject(box.UID).Zone)
			isEarlier := func(flow nft.Flow) bool { return flow.Zone != zone }
			r.expect(slices.ContainsFunc(r.entriesOf(box), isEarlier), "the earlier tenants' entries are still there")
			if dialect == "rules" {
				r.faults.clear()
			} else {
				r.restart()
			}
			r.Eventually("they are purged", func() bool { return !slices.ContainsFunc(r.entriesOf(box), isEarlier) })

			r.restart()
			r.must(r.replace(box, only(first, second), true))
			r.World.Push(flows[len(flows)-1], "after all that")
			r.expectNext(socket, "after all that")
			stream.Continues()

			r.must(r.remove(box))
			r.Eventually("the last tenant is purged too", func() bool { return len(r.entriesOf(box)) == 0 })
		})
	}
}

func TestUnpurgedFlowsDoNotUseUpTheNextTenantsQuota(t *testing.T) {
	r := newRig(t)
	box := r.create(r.Sandbox("last"), only(first))
	socket := box.ListenUDP(box.IP + ":5000")
	for port := range uint16(2 * maxFlows) {
		_, err := socket.WriteToUDPAddrPort(nil, netip.AddrPortFrom(echoAtFirst.Addr(), 20000+port))
		r.must(err)
	}
	r.Eventually("the quota is used up", func() bool {
		drops, err := r.table.Drops()
		return err == nil && drops[nft.DropFlowLimit] > 0
	})
	r.faults.inject(noSweep)
	box = r.create(box.Reset("next"), only(first))
	for range 40 { // some for each of the quota's lists
		r.expect(r.reaches(box, first), "a new flow passes")
	}
}
