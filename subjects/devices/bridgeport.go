package devices

import (
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"
)

// MAC is an Ethernet address. The zero value is none.
type MAC [6]byte

// bridgePort is a device that is attached to a bridge.
type bridgePort struct {
	name          string
	index, bridge int

	// canLock is false before Linux 5.18, which added the flag "locked".
	canLock bool
	guarded bool // it has the flags that setGuarded sets
}

// guardFlags are a bridge port's flags while it is guarded. By default, each has the other value.
var guardFlags = map[int]bool{
	nl.IFLA_BRPORT_ISOLATED:      true,  // no frame goes to another isolated bridge port
	nl.IFLA_BRPORT_LEARNING:      false, // no frame adds or moves a forwarding entry
	nl.IFLA_BRPORT_UNICAST_FLOOD: false, // no frame for an unknown MAC is copied here
	nl.IFLA_BRPORT_LOCKED:        true,  // a frame's source must have a forwarding entry for this bridge port
}

func listBridgePorts() (ports []bridgePort, err error) {
	replies, err := retry(func() ([][]byte, error) {
		request := nl.NewNetlinkRequest(unix.RTM_GETLINK, unix.NLM_F_DUMP)
		request.AddData(nl.NewIfInfomsg(unix.AF_BRIDGE))
		return request.Execute(unix.NETLINK_ROUTE, unix.RTM_NEWLINK)
	})
	if err != nil {
		return nil, fmt.Errorf("listing bridge ports: %w", err)
	}
	for _, reply := range replies {
		attrs := attributesOf(reply[unix.SizeofIfInfomsg:])
		flags := attributesOf(attrs[unix.IFLA_PROTINFO])
		if len(flags) == 0 || len(attrs[unix.IFLA_MASTER]) != 4 {
			continue
		}
		port := bridgePort{
			name: unix.ByteSliceToString(attrs[unix.IFLA_IFNAME]), index: int(nl.DeserializeIfInfomsg(reply).Index),
			bridge:  int(binary.NativeEndian.Uint32(attrs[unix.IFLA_MASTER])),
			canLock: flags[nl.IFLA_BRPORT_LOCKED] != nil, guarded: true,
		}
		for flag, want := range guardFlags {
			if value := flags[flag]; len(value) == 1 && (value[0] != 0) != want {
				port.guarded = false
			}
		}
		ports = append(ports, port)
	}
	return ports, nil
}

// attributesOf returns no attributes if they are malformed.
func attributesOf(encoded []byte) map[int][]byte {
	parsed, _ := nl.ParseRouteAttr(encoded)
	attrs := map[int][]byte{}
	for _, attr := range parsed {
		attrs[int(attr.Attr.Type&nl.NLA_TYPE_MASK)] = attr.Value
	}
	return attrs
}

// setGuarded sets the guard's flags or the default ones, and forgets what the bridge has learned on the port.
func (p bridgePort) setGuarded(guarded bool) error {
	flags := nl.NewRtAttr(unix.IFLA_PROTINFO|unix.NLA_F_NESTED, nil)
	for flag, whileGuarded := range guardFlags {
		value := []byte{0}
		if whileGuarded == guarded {
			value[0] = 1
		}
		flags.AddRtAttr(flag, value) // an older kernel ignores a flag that it does not know
	}
	flags.AddRtAttr(nl.IFLA_BRPORT_FLUSH, nil)
	header := nl.NewIfInfomsg(unix.AF_BRIDGE)
	header.Index = int32(p.index)
	request := nl.NewNetlinkRequest(unix.RTM_SETLINK, unix.NLM_F_ACK)
	request.AddData(header)
	request.AddData(flags)
	_, err := request.Execute(unix.NETLINK_ROUTE, 0)
	return err
}

// forwardingEntry is sticky, so that not even a bridge port that still learns can take it over.
func (p bridgePort) forwardingEntry(mac MAC) *netlink.Neigh {
	return &netlink.Neigh{
		Family: unix.AF_BRIDGE, LinkIndex: p.index, HardwareAddr: mac[:],
		State: netlink.NUD_NOARP, Flags: netlink.NTF_MASTER | netlink.NTF_STICKY,
	}
}

// sourceFilter identifies the traffic control filter that stands in for the flag "locked".
func (p bridgePort) sourceFilter(command, flags int) *nl.NetlinkRequest {
	const priority, handle = 0xe653, 1 // any that nobody else uses
	request := nl.NewNetlinkRequest(command, flags|unix.NLM_F_ACK)
	request.AddData(&nl.TcMsg{
		Ifindex: int32(p.index), Parent: netlink.HANDLE_MIN_INGRESS, Handle: handle,
		Info: netlink.MakeHandle(priority, nl.Swap16(unix.ETH_P_ALL)),
	})
	request.AddData(nl.NewRtAttr(nl.TCA_KIND, nl.ZeroTerminated("bpf")))
	return request
}

// filterSource drops the frames that arrive from any other MAC. Its program is
// classic BPF, which needs no capability but NET_ADMIN.
func (p bridgePort) filterSource(mac MAC) error {
	const sourceOffset, next, dropFrame = 6, 1<<32 - 1, 2 // TC_ACT_UNSPEC and TC_ACT_SHOT
	program, err := bpf.Assemble([]bpf.Instruction{
		bpf.LoadAbsolute{Off: sourceOffset, Size: 4},
		bpf.JumpIf{Cond: bpf.JumpNotEqual, Val: binary.BigEndian.Uint32(mac[:]), SkipTrue: 3},
		bpf.LoadAbsolute{Off: sourceOffset + 4, Size: 2},
		bpf.JumpIf{Cond: bpf.JumpNotEqual, Val: uint32(binary.BigEndian.Uint16(mac[4:])), SkipTrue: 1},
		bpf.RetConstant{Val: next},
		bpf.RetConstant{Val: dropFrame},
	})
	if err != nil {
		return err
	}
	encoded, err := binary.Append(nil, binary.NativeEndian, program)
	if err != nil {
		return err
	}
	options := nl.NewRtAttr(nl.TCA_OPTIONS, nil)
	options.AddRtAttr(nl.TCA_BPF_OPS_LEN, nl.Uint16Attr(uint16(len(program))))
	options.AddRtAttr(nl.TCA_BPF_OPS, encoded)
	options.AddRtAttr(nl.TCA_BPF_FLAGS, nl.Uint32Attr(nl.TCA_BPF_FLAG_ACT_DIRECT))
	request := p.sourceFilter(unix.RTM_NEWTFILTER, unix.NLM_F_CREATE|unix.NLM_F_REPLACE)
	request.AddData(options)

	err = netlink.QdiscAdd(&netlink.Clsact{QdiscAttrs: netlink.QdiscAttrs{LinkIndex: p.index, Handle: netlink.MakeHandle(0xffff, 0), Parent: netlink.HANDLE_CLSACT}})
	if err == nil || errors.Is(err, unix.EEXIST) {
		_, err = request.Execute(unix.NETLINK_ROUTE, 0)
	}
	if err != nil {
		return fmt.Errorf("before Linux 5.18, a kernel without the bridge family of nftables needs the modules "+
			"sch_ingress and cls_bpf (CONFIG_NET_SCH_INGRESS, CONFIG_NET_CLS_BPF): %w", err)
	}
	return nil
}

// removeSourceFilter ignores errors, which mean that there is no filter.
func (p bridgePort) removeSourceFilter() {
	_, _ = p.sourceFilter(unix.RTM_DELTFILTER, 0).Execute(unix.NETLINK_ROUTE, 0)
}
