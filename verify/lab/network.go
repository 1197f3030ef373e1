package lab

import (
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/netip"
	"os"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/vishvananda/netlink"
	"go4.org/netipx"
	"golang.org/x/sys/unix"
)

const (
	uplink   = "eth0"
	router   = "192.0.2.1"
	router6  = "2001:db8::1"
	slotMTU  = 1450
	anywhere = "0.0.0.0/0"
)

// wirePod joins the pod to the outside and does what the Fastlet does at start.
func (l *Lab) wirePod(outside *Host) {
	l.t.Helper()
	l.must(l.Pod.addVeth(netlink.LinkAttrs{Name: uplink, MTU: 1500}, outside))
	l.must(outside.configure(uplink, router+"/24"))
	l.must(l.Pod.configure(uplink, PodAddress+"/24"))
	l.must(l.Pod.route(uplink, anywhere, router))
	if l.layout.ipv6 {
		l.must(outside.configure(uplink, router6+"/64"))
		l.must(l.Pod.configure(uplink, PodAddress6+"/64"))
		l.must(l.Pod.route(uplink, "::/0", router6))
	}
	l.Pod.Sysctl("net/ipv4/ip_forward", "1")
	l.must(l.masquerade())
	l.setBrNetfilter()
	if !l.layout.routed && !l.layout.lateBridge {
		l.must(l.ensureBridge())
	}
	l.must(errors.Join(l.Pod.awaitCarrier(uplink), outside.awaitCarrier(uplink)))
}

func (l *Lab) setBrNetfilter() {
	l.t.Helper()
	want, value := l.layout.brNetfilter, "1"
	if want != nil && !*want {
		value = "0"
	}
	for _, family := range []string{"iptables", "ip6tables", "arptables"} {
		err := l.Pod.sysctl("net/bridge/bridge-nf-call-"+family, value)
		switch {
		case !errors.Is(err, fs.ErrNotExist):
			l.must(err)
		case want != nil && *want && os.Getenv("CI") == "true":
			l.t.Fatalf("br_netfilter is not loaded: sudo modprobe br_netfilter")
		case want != nil && *want:
			l.t.Skipf("br_netfilter is not loaded: sudo modprobe br_netfilter")
		}
	}
}

// masquerade adds "ip saddr SLOTS oifname eth0 masquerade" in a table of its own.
func (l *Lab) masquerade() error {
	conn, err := nftables.New(nftables.WithNetNSFd(l.Pod.Fd()))
	if err != nil {
		return err
	}
	table := conn.AddTable(&nftables.Table{Family: nftables.TableFamilyIPv4, Name: "fastlet"})
	chain := conn.AddChain(&nftables.Chain{
		Table: table, Name: "postrouting", Type: nftables.ChainTypeNAT,
		Hooknum: nftables.ChainHookPostrouting, Priority: nftables.ChainPriorityNATSource,
	})
	slots := netipx.PrefixIPNet(l.layout.slots)
	conn.AddRule(&nftables.Rule{Table: table, Chain: chain, Exprs: []expr.Any{
		&expr.Payload{DestRegister: 1, Base: expr.PayloadBaseNetworkHeader, Offset: 12, Len: 4},
		&expr.Bitwise{SourceRegister: 1, DestRegister: 1, Len: 4, Mask: slots.Mask, Xor: make([]byte, 4)},
		&expr.Cmp{Register: 1, Data: slots.IP},
		&expr.Meta{Register: 1, Key: expr.MetaKeyOIFNAME},
		&expr.Cmp{Register: 1, Data: []byte(uplink + "\x00")},
		&expr.Masq{},
	}})
	if err := conn.Flush(); err != nil {
		return fmt.Errorf("add the masquerade rule: %w", err)
	}
	return nil
}

func (l *Lab) ensureBridge() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.hasBridge {
		return nil
	}
	// Without an address of its own, a bridge changes it as ports come and go.
	attrs := netlink.LinkAttrs{Name: Bridge, HardwareAddr: net.HardwareAddr(GatewayMAC)}
	if err := l.Pod.Do(func() error { return netlink.LinkAdd(&netlink.Bridge{LinkAttrs: attrs}) }); err != nil {
		return fmt.Errorf("add the bridge: %w", err)
	}
	l.hasBridge = true
	return l.Pod.configure(Bridge, fmt.Sprintf("%s/%d", l.Gateway(), l.layout.slots.Bits()))
}

// wireSlot joins a slot to the pod, and returns once packets can flow.
func (l *Lab) wireSlot(slot *Host, ip, veth string) error {
	if err := l.Pod.addVeth(netlink.LinkAttrs{Name: veth, MTU: slotMTU}, slot); err != nil {
		return err
	}
	var err error
	if l.layout.routed {
		err = errors.Join(
			l.Pod.configure(veth, l.Gateway()+"/32"),
			slot.configure(uplink, ip+"/32"),
			l.Pod.route(veth, ip+"/32", ""),
			slot.route(uplink, l.Gateway()+"/32", ""),
		)
	} else {
		err = errors.Join(
			l.ensureBridge(),
			l.Pod.onLink(veth, func(link netlink.Link) error {
				return netlink.LinkSetMaster(link, &netlink.Bridge{LinkAttrs: netlink.LinkAttrs{Name: Bridge}})
			}),
			l.Pod.configure(veth),
			slot.configure(uplink, fmt.Sprintf("%s/%d", ip, l.layout.slots.Bits())),
		)
	}
	if err != nil {
		return err
	}
	err = errors.Join(slot.route(uplink, anywhere, l.Gateway()), slot.awaitCarrier(uplink), l.Pod.awaitCarrier(veth))
	if err != nil || l.layout.routed {
		return err
	}
	return l.Pod.awaitCarrier(Bridge)
}

// unwireSlot also makes the pod forget the slot's MAC, as its successor has another.
func (l *Lab) unwireSlot(ip, veth string) error {
	if err := l.Pod.onLink(veth, netlink.LinkDel); err != nil || l.layout.routed {
		return err
	}
	err := l.Pod.onLink(Bridge, func(link netlink.Link) error {
		return netlink.NeighDel(&netlink.Neigh{LinkIndex: link.Attrs().Index, IP: net.ParseIP(ip)})
	})
	if errors.Is(err, unix.ENOENT) {
		return nil
	}
	return err
}

// addVeth makes a pair whose other end is the peer's eth0.
func (h *Host) addVeth(attrs netlink.LinkAttrs, peer *Host) error {
	veth := &netlink.Veth{LinkAttrs: attrs, PeerName: uplink, PeerNamespace: netlink.NsFd(peer.Fd())}
	if err := h.Do(func() error { return netlink.LinkAdd(veth) }); err != nil {
		return fmt.Errorf("%s: add %s: %w", h, attrs.Name, err)
	}
	return nil
}

func (h *Host) onLink(name string, f func(netlink.Link) error) error {
	err := h.Do(func() error {
		link, err := netlink.LinkByName(name)
		if err != nil {
			return err
		}
		return f(link)
	})
	if err != nil {
		return fmt.Errorf("%s: %s: %w", h, name, err)
	}
	return nil
}

// configure gives a device addresses and sets it up.
func (h *Host) configure(name string, cidrs ...string) error {
	return h.onLink(name, func(link netlink.Link) error {
		for _, cidr := range cidrs {
			address, err := netlink.ParseAddr(cidr)
			if err != nil {
				return err
			}
			address.Flags = unix.IFA_F_NODAD
			if err := netlink.AddrReplace(link, address); err != nil {
				return fmt.Errorf("add %s: %w", cidr, err)
			}
		}
		return netlink.LinkSetUp(link)
	})
}

// route adds a route, on the link itself if via is empty.
func (h *Host) route(name, cidr, via string) error {
	return h.onLink(name, func(link netlink.Link) error {
		route := &netlink.Route{LinkIndex: link.Attrs().Index, Dst: netipx.PrefixIPNet(netip.MustParsePrefix(cidr)), Gw: net.ParseIP(via)}
		if via == "" {
			route.Scope = netlink.SCOPE_LINK
		}
		return netlink.RouteAdd(route)
	})
}

// awaitCarrier waits for the kernel, which notices a carrier late and drops packets until then.
func (h *Host) awaitCarrier(name string) error {
	var (
		state netlink.LinkOperState
		err   error
	)
	up := poll(func() bool {
		err = h.onLink(name, func(link netlink.Link) error { state = link.Attrs().OperState; return nil })
		return err != nil || state == netlink.OperUp || name == Bridge && state == netlink.OperUnknown
	})
	if !up {
		return fmt.Errorf("%s: %s stays %v", h, name, state)
	}
	return err
}

// AddAddress gives the host's eth0 one more address, say to forge a source with.
func (h *Host) AddAddress(address string) {
	h.lab.t.Helper()
	ip, err := netip.ParseAddr(address)
	h.lab.must(err)
	h.lab.must(h.configure(uplink, netip.PrefixFrom(ip, ip.BitLen()).String()))
}
