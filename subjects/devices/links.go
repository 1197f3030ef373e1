package devices

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net"

	"github.com/vishvananda/netlink/nl"
	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"
)

// link is the little that we need to know of a device. The library's own type takes
// twice as long to get, and a pod has hundreds of devices.
type link struct {
	name, kind    string
	index, master int
	isEthernet    bool
	mac           net.HardwareAddr
	options       bridgeOptions // zero unless it is a bridge

	// These two are the encoded attributes that locate a veth's other end, if that is in another namespace.
	peerIndex, peerNamespace []byte
}

func parseLink(message []byte) link {
	header := nl.DeserializeIfInfomsg(message)
	l := link{index: int(header.Index), isEthernet: header.Type == unix.ARPHRD_ETHER}
	attrs, _ := nl.ParseRouteAttr(message[unix.SizeofIfInfomsg:]) // the kernel's own are well formed
	for _, attr := range attrs {
		switch attr.Attr.Type & nl.NLA_TYPE_MASK {
		case unix.IFLA_IFNAME:
			l.name = unix.ByteSliceToString(attr.Value)
		case unix.IFLA_LINKINFO:
			info := attributesOf(attr.Value)
			l.kind = unix.ByteSliceToString(info[unix.IFLA_INFO_KIND])
			if l.kind == "bridge" {
				l.options = parseBridgeOptions(attributesOf(info[unix.IFLA_INFO_DATA]))
			}
		case unix.IFLA_MASTER:
			l.master = int(binary.NativeEndian.Uint32(attr.Value))
		case unix.IFLA_ADDRESS:
			l.mac = attr.Value
		case unix.IFLA_LINK:
			l.peerIndex = attr.Value
		case unix.IFLA_LINK_NETNSID:
			l.peerNamespace = attr.Value
		}
	}
	return l
}

// linkReader asks the kernel about devices. The zero value opens a socket for each request.
type linkReader struct{ sockets map[int]*nl.SocketHandle }

func (r linkReader) ask(flags int, index int32, attrs ...*nl.RtAttr) (links []link, err error) {
	const skipStatistics = 1 << 3 // RTEXT_FILTER_SKIP_STATS
	header := nl.NewIfInfomsg(unix.AF_UNSPEC)
	header.Index = index
	request := nl.NewNetlinkRequest(unix.RTM_GETLINK, flags)
	request.Sockets = r.sockets
	request.AddData(header)
	for _, attr := range append(attrs, nl.NewRtAttr(unix.IFLA_EXT_MASK, nl.Uint32Attr(skipStatistics))) {
		request.AddData(attr)
	}
	replies, err := request.Execute(unix.NETLINK_ROUTE, unix.RTM_NEWLINK)
	for _, reply := range replies {
		links = append(links, parseLink(reply))
	}
	return links, err
}

func listLinks() ([]link, error) {
	links, err := retry(func() ([]link, error) { return linkReader{}.ask(unix.NLM_F_DUMP, 0) })
	if err != nil {
		return nil, fmt.Errorf("listing devices: %w", err)
	}
	return links, nil
}

func (r linkReader) peerMAC(l link) net.HardwareAddr {
	if l.kind != "veth" || l.peerIndex == nil || l.peerNamespace == nil {
		return nil
	}
	peers, err := r.ask(0, int32(binary.NativeEndian.Uint32(l.peerIndex)), nl.NewRtAttr(unix.IFLA_TARGET_NETNSID, l.peerNamespace))
	if err != nil || len(peers) != 1 {
		return nil
	}
	return peers[0].mac
}

// Device is one network device. The zero value is none.
type Device struct {
	Index int
	MAC   net.HardwareAddr

	// PeerMAC is the address of a veth's other end, if that end is in another namespace.
	PeerMAC net.HardwareAddr
}

// Find returns the device of that name, or the zero Device.
func Find(name string) (Device, error) {
	socket, err := nl.GetNetlinkSocketAt(netns.None(), netns.None(), unix.NETLINK_ROUTE)
	if err != nil {
		return Device{}, fmt.Errorf("looking up device %q: %w", name, err)
	}
	defer socket.Close()
	reader := linkReader{map[int]*nl.SocketHandle{unix.NETLINK_ROUTE: {Socket: socket}}}
	links, err := reader.ask(0, 0, nl.NewRtAttr(unix.IFLA_IFNAME, nl.ZeroTerminated(name)))
	if errors.Is(err, unix.ENODEV) || err == nil && len(links) == 0 {
		return Device{}, nil
	} else if err != nil {
		return Device{}, fmt.Errorf("looking up device %q: %w", name, err)
	}
	return Device{Index: links[0].index, MAC: links[0].mac, PeerMAC: reader.peerMAC(links[0])}, nil
}
