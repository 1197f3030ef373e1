package devices

import (
	"encoding/binary"
	"errors"
	"fmt"
	"slices"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// A new bridge port has no flags until a Guard sets them, and the process may be down by then. So
// the bridge itself has to keep a new bridge port closed. It filters VLANs and has no default VLAN,
// so a bridge port passes nothing until the Guard has locked it and put it in slotVLAN.
//
// Some kernels cannot filter VLANs. There the bridge hands IP frames to the IP hooks, if
// br_netfilter is loaded, and the chain "forward" drops those that go to a sibling.
const (
	slotVLAN = 1 // the kernel's default; frames stay untagged

	// markerVLAN carries nothing. The next process knows by it that the bridge's VLANs are ours.
	markerVLAN = 4094
)

// bridgeOptions are the options of a bridge that decide what a new bridge port can do.
type bridgeOptions struct {
	canFilterVLANs, filtersVLANs bool
	defaultVLAN                  uint16

	canCallIPHooks, callsIPHooks bool
}

func parseBridgeOptions(attrs map[int][]byte) (o bridgeOptions) {
	isOn := func(option int) bool { return slices.Equal(attrs[option], []byte{1}) }
	if vlan := attrs[unix.IFLA_BR_VLAN_DEFAULT_PVID]; len(vlan) == 2 {
		o.canFilterVLANs, o.filtersVLANs, o.defaultVLAN = true, isOn(unix.IFLA_BR_VLAN_FILTERING), binary.NativeEndian.Uint16(vlan)
	}
	o.canCallIPHooks = attrs[unix.IFLA_BR_NF_CALL_IPTABLES] != nil
	o.callsIPHooks = isOn(unix.IFLA_BR_NF_CALL_IPTABLES) && isOn(unix.IFLA_BR_NF_CALL_IP6TABLES)
	return o
}

func setBridgeOption(bridge, option int, value []byte) error {
	header := nl.NewIfInfomsg(unix.AF_UNSPEC)
	header.Index = int32(bridge)
	info := nl.NewRtAttr(unix.IFLA_LINKINFO, nil)
	info.AddRtAttr(nl.IFLA_INFO_KIND, nl.NonZeroTerminated("bridge"))
	info.AddRtAttr(nl.IFLA_INFO_DATA, nil).AddRtAttr(option, value)
	request := nl.NewNetlinkRequest(unix.RTM_NEWLINK, unix.NLM_F_ACK)
	request.AddData(header)
	request.AddData(info)
	_, err := request.Execute(unix.NETLINK_ROUTE, 0)
	return err
}

func setCallsIPHooks(bridge int, on byte) error {
	if err := setBridgeOption(bridge, unix.IFLA_BR_NF_CALL_IPTABLES, []byte{on}); err != nil {
		return err
	}
	return setBridgeOption(bridge, unix.IFLA_BR_NF_CALL_IP6TABLES, []byte{on})
}

// vlans holds the VLANs of each bridge and bridge port, by its index.
type vlans map[int32][]*nl.BridgeVlanInfo

func listVLANs() (vlans, error) {
	found, err := retry(netlink.BridgeVlanList)
	if err != nil {
		return nil, fmt.Errorf("listing VLANs: %w", err)
	}
	return found, nil
}

func (v vlans) has(device int, id uint16) bool {
	return slices.ContainsFunc(v[int32(device)], func(vlan *nl.BridgeVlanInfo) bool { return vlan.Vid == id })
}

func (v vlans) anyMarker() bool {
	for device := range v {
		if v.has(int(device), markerVLAN) {
			return true
		}
	}
	return false
}

func deviceAt(index int) netlink.Link {
	return &netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: index}}
}

func joinSlotVLAN(device int, isBridge bool) error {
	const isDefault, untagged = true, true
	return netlink.BridgeVlanAdd(deviceAt(device), slotVLAN, isDefault, untagged, isBridge, false)
}

// closeNewPorts comes after the bridge's ports have been locked. Filtering is turned
// on last, so no open flow loses a frame. A later call completes one that failed.
func (s *bridgeState) closeNewPorts(bridge int) error {
	options, isOurs := s.links[bridge].options, s.ownsVLANs(bridge)
	isUntouched := options.canFilterVLANs && !options.filtersVLANs && options.defaultVLAN == slotVLAN && s.hasNoForeignVLAN(bridge)
	if !isOurs && !isUntouched {
		if options.canCallIPHooks && !options.callsIPHooks {
			return setCallsIPHooks(bridge, 1)
		}
		return nil
	}
	if !isOurs || options.defaultVLAN != 0 {
		if err := s.dropDefaultVLAN(bridge); err != nil {
			return err
		}
	}
	var errs []error
	if !s.vlans.has(bridge, slotVLAN) {
		errs = append(errs, joinSlotVLAN(bridge, true))
	}
	for _, port := range s.ports {
		if mac, isLocked := s.locked[port.index]; isLocked && port.bridge == bridge {
			errs = append(errs, s.open(port, mac))
		}
	}
	if err := errors.Join(errs...); err != nil || options.filtersVLANs {
		return err
	}
	return setBridgeOption(bridge, unix.IFLA_BR_VLAN_FILTERING, []byte{1})
}

// dropDefaultVLAN also takes the bridge and its ports out of that VLAN.
func (s *bridgeState) dropDefaultVLAN(bridge int) (err error) {
	if err := netlink.BridgeVlanAdd(deviceAt(bridge), markerVLAN, false, false, true, false); err != nil {
		return err
	}
	if err := setBridgeOption(bridge, unix.IFLA_BR_VLAN_DEFAULT_PVID, nl.Uint16Attr(0)); err != nil {
		return err
	}
	s.vlans, err = listVLANs()
	return err
}

// open puts a bridge port in slotVLAN, where its MAC needs a forwarding entry of its own.
func (s *bridgeState) open(port bridgePort, mac MAC) (err error) {
	if !s.vlans.has(port.index, slotVLAN) {
		err = joinSlotVLAN(port.index, false)
	}
	if err == nil && mac != (MAC{}) && !slices.Contains(s.pinnedInVLAN[port.index], mac) {
		err = netlink.NeighSet(port.forwardingEntry(mac)) // for each VLAN that the bridge port is in
	}
	if err != nil && stillAttached(port) {
		return fmt.Errorf("bridge port %s: %w", port.name, err)
	}
	return nil
}

// reopenNewPorts undoes closeNewPorts. The marker goes last, so a later call completes one that failed.
func (s *bridgeState) reopenNewPorts(bridge int) error {
	if !s.ownsVLANs(bridge) {
		if s.links[bridge].options.callsIPHooks {
			return setCallsIPHooks(bridge, 0)
		}
		return nil
	}
	if err := setBridgeOption(bridge, unix.IFLA_BR_VLAN_FILTERING, []byte{0}); err != nil {
		return err
	}
	if err := setBridgeOption(bridge, unix.IFLA_BR_VLAN_DEFAULT_PVID, nl.Uint16Attr(slotVLAN)); err != nil {
		return err
	}
	return netlink.BridgeVlanDel(deviceAt(bridge), markerVLAN, false, false, true, false)
}

// ownsVLANs goes by more than the marker, which is also a VLAN that another program may use.
func (s *bridgeState) ownsVLANs(bridge int) bool {
	return s.links[bridge].kind == "bridge" && s.vlans.has(bridge, markerVLAN) && s.hasNoForeignVLAN(bridge)
}

func (s *bridgeState) hasNoForeignVLAN(bridge int) bool {
	for device, link := range s.links {
		isForeign := func(vlan *nl.BridgeVlanInfo) bool {
			return vlan.Vid != slotVLAN && (device != bridge || vlan.Vid != markerVLAN)
		}
		if (device == bridge || link.master == bridge) && slices.ContainsFunc(s.vlans[int32(device)], isForeign) {
			return false
		}
	}
	return true
}
