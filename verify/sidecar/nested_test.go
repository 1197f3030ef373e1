package sidecar

import (
	"errors"
	"net"
	"net/http"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/miekg/dns"
	"github.com/vishvananda/netlink"

	"fastlet-egress/verify/lab"
)

const nestedGateway6 = "fd00:30::1"

// container adds a namespace behind a bridge and masquerading, as dockerd makes one, with IPv6 routed.
func (s sidecar) container(name string) *lab.Sandbox {
	c := s.Sandbox(name)
	s.Pod.Sysctl("net/ipv6/conf/all/forwarding", "1")
	s.Pod.MustRun("ip", "address", "replace", nestedGateway6+"/64", "dev", lab.Bridge, "nodad")
	c.MustRun("ip", "address", "add", "fd00:30::"+strings.TrimPrefix(c.Veth, "fh")+"/64", "dev", "eth0", "nodad")
	c.MustRun("ip", "route", "add", "::/0", "via", nestedGateway6)
	s.World.MustRun("ip", "route", "replace", "fd00:30::/64", "via", lab.PodAddress6)
	s.World.MustRun("ip", "route", "replace", "172.30.0.0/24", "via", lab.PodAddress)
	return c
}

func (s sidecar) containerAsks(c *lab.Sandbox, server string, f family, name string, want ...string) {
	s.t.Helper()
	for _, network := range []string{"udp", "tcp"} {
		if got, err := c.Exchange(network, server, lab.Query(name, f.kind), lab.Patience); err != nil || !slices.Equal(got.Addresses(), want) {
			s.t.Fatalf("%s from %s over %s: %v, %v; want %v", name, server, network, got.Msg, err, want)
		}
	}
}

func TestNestedContainersHaveThePodsPolicy(t *testing.T) {
	eachFamily(t, func(s sidecar, f family) {
		c := s.container("a")
		c.Passes(f.other, 443)
		s.Egress.Start(lab.Settings{"RULES": onlyGood})
		c.Dropped(f.good, 443)
		s.containerAsks(c, f.other, f, "other.test")
		s.containerAsks(c, f.other, f, "good.test", f.good)
		c.Dropped(f.other, 443)
		c.DroppedUDP(f.other, lab.UDPPort)
		c.Dropped(f.good, 853)
		flows := []*lab.Flow{c.Open("tcp", f.good, 443), c.Open("udp", f.good, lab.UDPPort)}

		s.dropping(http.MethodPut, lab.DefaultAllow(lab.Deny(f.good))).OK()
		for _, flow := range flows {
			flow.Ended()
		}
		c.Passes(f.other, 443)
		s.ConfigMap.Apply(lab.Rules{lab.DenyAlways: f.other})
		c.Dropped(f.other, 443)
		if s.World.Resolver.Asked("other.test") > 0 {
			s.t.Error("a denied name reached the resolver")
		}
	})
}

func TestNestedContainersGoThroughTheProxy(t *testing.T) {
	eachFamily(t, func(s sidecar, f family) {
		s.ConfigMap.Publish(lab.Rules{lab.PortCap: "80\n443"})
		s.Egress.Start(lab.Settings{"RULES": onlyGood, "MODE": modeProxy})
		c := s.container("made after the start")
		s.Eventually("the container's network is known", func() bool { _, err := c.Visit("good.test", f.good, 443); return err == nil })
		c.Served("good.test", f.good, 80)
		c.Rejected("evil.test", f.good, 443)
		c.Dropped(f.good, 8443)
	})
}

func TestNestedContainersHaveTheirNamesGatedInDNSMode(t *testing.T) {
	t.Parallel()
	s := newSidecar(t)
	c := s.container("a")
	s.Egress.Start(lab.Settings{"RULES": onlyGood, "MODE": modeDNS})
	s.containerAsks(c, lab.Resolver1, families[0], "other.test")
	s.containerAsks(c, lab.Resolver1, families[0], "good.test", lab.Web)
	c.Passes(lab.Other, 443)
	s.World.DroppedUDP(lab.PodAddress, 15353)
}

func TestTrafficThatStaysInThePodOrComesInIsNotJudged(t *testing.T) {
	t.Parallel()
	for _, mode := range []string{modeNFT, modeProxy} {
		t.Run(mode, func(t *testing.T) {
			t.Parallel()
			s := newSidecar(t)
			a, b := s.container("a"), s.container("b")
			for _, host := range []*lab.Host{b.Host, s.Pod} {
				host.ServeEcho(7000)
				host.ServeEcho(53) // a name server for the containers' own names
			}
			s.Nft("add table ip docker; add chain ip docker published { type nat hook prerouting priority -100; };" +
				"add rule ip docker published ip daddr " + lab.PodAddress + " tcp dport 8000 dnat to " + b.IP + ":7000")
			s.ConfigMap.Publish(lab.Rules{lab.DenyAlways: "0.0.0.0/0\n::/0", lab.PortCap: "443"})
			s.Egress.Start(lab.Settings{"MODE": mode})

			flows := []*lab.Flow{s.World.Open("tcp", lab.PodAddress, 8000), a.Open("tcp", lab.PodAddress, 7000)}
			for _, network := range []string{"tcp", "udp"} {
				for _, to := range []string{b.IP, lab.Gateway} {
					flows = append(flows, a.Open(network, to, 7000), a.Open(network, to, 53))
				}
				flows = append(flows, a.Open(network, "fd00:30::5", 7000), a.Open(network, nestedGateway6, 7000),
					s.World.Open(network, b.IP, 7000), s.World.Open(network, "fd00:30::5", 7000))
			}
			s.dropping(http.MethodPatch, []lab.Rule{lab.Deny("0.0.0.0/0")}).OK(`"droppedEstablished":0`)
			s.Egress.Restart()
			for _, flow := range flows {
				flow.Continues()
			}
		})
	}
}

func TestAQueryToAPodWithNoNameServerIsOurs(t *testing.T) {
	t.Parallel()
	lab.Needs(t, "socket")
	s := newSidecar(t)
	c := s.container("a")
	s.Egress.Start(lab.Settings{"RULES": onlyGood})
	s.containerAsks(c, lab.Gateway, families[0], "good.test", lab.Web)
}

// A reply to a forged source would carry the container's data to a denied host.
func TestAContainerCannotPoseAsAnInboundConnection(t *testing.T) {
	t.Parallel()
	s := newSidecar(t)
	liar, accomplice := s.container("liar"), s.container("accomplice")
	for _, host := range []*lab.Host{accomplice.Host, s.Pod} {
		host.ServeEcho(7000)
		host.Sysctl("net/ipv4/conf/all/rp_filter", "2")
	}
	// reflect has each of the two echo a datagram to the address, and returns how many arrive.
	reflect := func(address string) int {
		dialer := &net.Dialer{LocalAddr: &net.UDPAddr{IP: net.ParseIP(address), Port: lab.UDPPort}, Control: func(_, _ string, socket syscall.RawConn) (err error) {
			_ = socket.Control(func(fd uintptr) { err = syscall.SetsockoptInt(int(fd), syscall.SOL_IP, syscall.IP_TRANSPARENT, 1) })
			return err
		}}
		for _, to := range []string{accomplice.IP, lab.PodAddress} {
			lab.WithoutForks(func() {
				conn, err := liar.DialWith(t.Context(), dialer, "udp", lab.HostPort(to, 7000))
				must(t, err)
				_, err = conn.Write([]byte("secret"))
				must(t, errors.Join(err, conn.Close()))
			})
		}
		time.Sleep(lab.Silence)
		return len(s.World.Datagrams(address))
	}
	// Or the echoes would go to and fro for ever.
	s.World.MustRun("nft", "add table ip t; add chain ip t c { type filter hook output priority 0; }; add rule ip t c udp dport 7000 drop")
	s.Eventually("the trick works with no rules", func() bool { return reflect(lab.Web2) >= 2 })
	s.Egress.Start(lab.Settings{"RULES": lab.DefaultAllow(lab.Deny(lab.Other))})
	if arrived := reflect(lab.Other); arrived > 0 {
		t.Errorf("%d datagrams reached a denied host", arrived)
	}
}

func TestRefusalsAndResets(t *testing.T) {
	for _, mode := range []string{modeNFT, modeProxy} {
		t.Run(mode, func(t *testing.T) {
			eachFamily(t, func(s sidecar, f family) {
				c := s.container("a")
				s.ConfigMap.Publish(lab.Rules{lab.DenyAlways: f.other, "deny.action": "reject"})
				s.Egress.Start(lab.Settings{"RULES": lab.DefaultAllow(), "MODE": mode})
				for _, host := range []*lab.Host{s.Pod, c.Host} {
					if !lab.Lacks("reject") {
						host.Refused(f.other, 443)
					}
					session := host.Session("good.test", f.good, 80)
					time.Sleep(lab.Silence) // for the delayed acknowledgements
					must(s.t, s.Pod.Do(func() error { return netlink.ConntrackTableFlush(netlink.ConntrackTable) }))
					session.WasReset()
				}
			})
		})
	}
}

// Without zones, a query of the workload's could inherit the conntrack entry of one of the sidecar's.
func TestAReusedPortDoesNotGetPastTheDNSServer(t *testing.T) {
	t.Parallel()
	for _, mode := range []string{modeDNS, modeNFT} {
		for _, disabled := range []string{"", "zones"} {
			s := start(t, onlyGood, lab.Settings{"MODE": mode, "DISABLE_KERNEL_FEATURES": disabled})
			s.Pod.Resolves("good.test", lab.Web)
			var flows []*netlink.ConntrackFlow
			must(t, s.Pod.Do(func() (err error) {
				flows, err = netlink.ConntrackTableList(netlink.ConntrackTable, netlink.FAMILY_V4)
				return err
			}))
			tried := 0
			for _, flow := range flows {
				if flow.Reverse.SrcPort != 53 {
					continue // the workload's own, which was redirected
				}
				dialer := &net.Dialer{LocalAddr: &net.UDPAddr{Port: int(flow.Forward.SrcPort)}}
				if conn, err := s.Pod.DialWith(t.Context(), dialer, "udp", lab.HostPort(lab.Resolver1, 53)); err == nil {
					tried++
					client := dns.Client{Timeout: lab.Silence}
					_, _, _ = client.ExchangeWithConn(lab.Query("other.test", dns.TypeA), &dns.Conn{Conn: conn}) // the resolver's record decides
					conn.Close()
				}
			}
			if asked := s.World.Resolver.Asked("other.test"); tried == 0 || asked > 0 {
				t.Errorf("%s, without %q: of %d queries, %d reached the resolver", mode, disabled, tried, asked)
			}
		}
	}
}
