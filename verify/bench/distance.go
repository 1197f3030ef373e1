package main

import (
	"fmt"
	"time"

	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"

	"fastlet-egress/verify/lab"
)

const farRoundTrip = 20 * time.Millisecond

// Where things are in a frame that has no IP options.
const (
	protocolOffset = 14 + 9
	tcpFlagsOffset = 14 + 20 + 13
	synFlag        = 0x02
)

// distanceOrigins makes the World answer a SYN only after connect has returned, as a real origin does.
// Over a bare veth the whole handshake happens inside that system call, which spares a proxy a wait.
// With a round trip, every TCP segment to the World is held for that long.
//
// The World drops those segments, and we read them from the
// device and deliver them again through loopback. What the World sends takes no detour.
func (l *pod) distanceOrigins(roundTrip time.Duration) {
	match := "meta l4proto tcp"
	filter := []bpf.Instruction{
		bpf.LoadAbsolute{Off: protocolOffset, Size: 1}, bpf.JumpIf{Cond: bpf.JumpEqual, Val: unix.IPPROTO_TCP, SkipTrue: 1}, bpf.RetConstant{},
	}
	if roundTrip == 0 {
		match = "tcp flags & syn == syn"
		filter = append(filter, bpf.LoadAbsolute{Off: tcpFlagsOffset, Size: 1}, bpf.JumpIf{Cond: bpf.JumpBitsSet, Val: synFlag, SkipTrue: 1}, bpf.RetConstant{})
	}
	l.World.StartDelay(l.t, &lab.Delay{
		From: "eth0", To: "lo", Time: roundTrip, Protocol: unix.ETH_P_IP, Filter: append(filter, bpf.RetConstant{Val: lab.WholeFrame}),
	})
	l.World.MustRun("nft", fmt.Sprintf(`table ip distance { chain prerouting { type filter hook prerouting priority 0; iifname "eth0" %s drop; }; }`, match))
}
