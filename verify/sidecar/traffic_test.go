package sidecar

import (
	"net"
	"net/http"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/miekg/dns"

	"fastlet-egress/verify/lab"
)

func TestVerdicts(t *testing.T) {
	eachFamily(t, func(s sidecar, f family) {
		s.Pod.Passes(f.good, 443)
		s.Pod.Passes(f.good, 853)
		s.Egress.Start(lab.Settings{"RULES": onlyGood})
		s.Nft("list", "chain", "inet", table, "egress")
		s.Pod.Dropped(f.good, 443)
		s.resolves(f, "good.test", f.good)
		s.Pod.Passes(f.good, 443)
		s.Pod.PassesUDP(f.good, lab.UDPPort)
		if !s.Pod.Pings(f.good) || s.Pod.Pings(f.other) {
			s.t.Error("ping does not follow the lease")
		}
		s.Pod.Dropped(f.good, 853)
		s.Pod.DroppedUDP(f.good, 853)
		s.Pod.Dropped(f.other, 443)
		s.Pod.DroppedUDP(f.other, lab.UDPPort)

		s.call(http.MethodPut, lab.DefaultDeny(lab.Allow("good.test", 443), lab.Allow(f.other, 80))).OK()
		s.Pod.Passes(f.good, 443)
		s.Pod.Dropped(f.good, 80)
		s.Pod.Passes(f.other, 80)
		s.Pod.Dropped(f.other, 443)

		s.call(http.MethodPut, lab.DefaultAllow(lab.Deny(f.other), lab.Deny("", 25))).OK()
		s.Pod.Passes(f.good, 80)
		s.Pod.Dropped(f.good, 25)
		s.Pod.Dropped(f.other, 80)
	})
}

func TestEveryQueryIsOurs(t *testing.T) {
	t.Parallel()
	s := start(t, onlyGood)
	for _, server := range []string{lab.Resolver1, lab.Resolver2, lab.Other, lab.Other6, lab.PodAddress, lab.PodAddress6, "127.0.0.1", "127.0.0.11", "::1"} {
		for _, network := range []string{"udp", "tcp"} {
			for name, want := range map[string]string{"good.test": "NOERROR", "other.test": "NXDOMAIN"} {
				if got, err := s.Pod.Exchange(network, server, lab.Query(name, dns.TypeA), lab.Patience); err != nil || got.Code() != want {
					t.Fatalf("%s from %s over %s: %v, %v; want %s", name, server, network, got.Msg, err, want)
				}
			}
		}
	}
	if s.World.Resolver.Asked("other.test") > 0 || len(s.World.Resolver2.Questions()) > 0 {
		t.Error("a query got past the sidecar")
	}
	s.Pod.Dropped(lab.Resolver1, 443)
	s.Pod.DroppedUDP(lab.Resolver1, lab.UDPPort)
	wantClosed := s.World.Refused
	if lab.Lacks("reject") {
		wantClosed = s.World.Dropped
	}
	wantClosed(lab.PodAddress, 15353)
	wantClosed(lab.PodAddress, 15354)
	s.World.DroppedUDP(lab.PodAddress, 15353)
	if got := s.Pod.MustRun("curl", "-sS", "-6", "https://good.test"); !strings.Contains(got, lab.Web6) {
		t.Errorf("curl over IPv6: %s", got)
	}
}

func TestANameOpensNoInternalAddress(t *testing.T) {
	t.Parallel()
	const internal6 = "fd00:1::10"
	s := start(t, everyName)
	s.World.Zone.Add("service.test", lab.Cluster, internal6)
	addresses := []string{lab.Cluster, internal6}
	for i, f := range families {
		s.resolves(f, "service.test", addresses[i])
		s.Pod.Dropped(addresses[i], 443)
	}
	s.ConfigMap.Apply(lab.Rules{"leasable.cidrs": "10.96.0.0/24\nfd00:1::/64"})
	for i, f := range families {
		s.resolves(f, "service.test", addresses[i])
		s.Pod.Passes(addresses[i], 443)
	}
}

func TestLoopbackNeighboursAndInboundWorkUnderAnyRules(t *testing.T) {
	t.Parallel()
	for _, mode := range []string{modeNFT, modeProxy} {
		t.Run(mode, func(t *testing.T) {
			t.Parallel()
			s := newSidecar(t)
			s.Pod.ServeEcho(7000)
			s.ConfigMap.Publish(lab.Rules{lab.DenyAlways: "0.0.0.0/0\n::/0\nevil.test", lab.PortCap: "443"})
			s.Egress.Start(lab.Settings{"MODE": mode})
			var flows []*lab.Flow
			for _, f := range families {
				// Each side has to find the other anew, and the pod's reply needs its own solicitation.
				s.Pod.MustRun("ip", "neigh", "flush", "all")
				s.World.MustRun("ip", "neigh", "flush", "all")
				for _, network := range []string{"tcp", "udp"} {
					flows = append(flows, s.World.Open(network, f.pod, 7000), s.Pod.Open(network, f.loopback, 7000), s.Pod.Open(network, f.pod, 7000))
				}
				s.Pod.MustRun("ip", "neigh", "flush", "all")
				s.Eventually("the pod answers ping", func() bool { return s.World.Pings(f.pod) })
				s.World.Refused(f.pod, 7001)
			}

			s.dropping(http.MethodPatch, []lab.Rule{lab.Deny("0.0.0.0/0"), lab.Deny("::/0")}).OK(`"droppedEstablished":0`)
			s.ConfigMap.Apply(lab.Rules{lab.DenyAlways: "0.0.0.0/0\n::/0", "drop.established": "true"})
			s.Egress.Restart()
			for _, flow := range flows {
				flow.Continues()
			}
			s.World.Client(lab.HostPort(lab.PodAddress6, 18080)).Get("/policy").OK()
		})
	}
}

func TestTheOverlay(t *testing.T) {
	eachFamily(t, func(s sidecar, f family) {
		s.Egress.Start(lab.Settings{"RULES": lab.DefaultDeny(lab.Allow("good.test"), lab.Allow("evil.test"), lab.Deny("other.test"), lab.Deny(f.other))})
		s.resolves(f, "evil.test", f.good)
		flow := s.Pod.Open("tcp", f.good, 8080)

		rules := lab.Rules{lab.DenyAlways: "evil.test", lab.AllowAlways: "other.test", lab.PortCap: "80\n443"}
		s.ConfigMap.Apply(rules)
		flow.Continues()
		s.Pod.Dropped(f.good, 443)
		s.Pod.NXDomain("evil.test")
		s.resolves(f, "good.test", f.good)
		s.Pod.Passes(f.good, 443)
		s.Pod.Dropped(f.good, 8080)
		s.resolves(f, "other.test", f.other)
		kept := s.Pod.Open("tcp", f.other, 443)

		s.ConfigMap.Refuse(lab.Rules{lab.DenyAlways: "10.0.0.0/33"})
		s.Pod.NXDomain("evil.test")

		rules[lab.DenyAlways], rules["drop.established"] = f.good, "true"
		s.ConfigMap.Apply(rules)
		flow.Ended()
		kept.Continues()
		s.call(http.MethodPut, lab.DefaultAllow(lab.Allow(f.good))).OK()
		s.Pod.Dropped(f.good, 443)
	})
}

func TestDropEstablished(t *testing.T) {
	eachFamily(t, func(s sidecar, f family) {
		const pushPort = 7000
		servers := make(chan net.Conn, 1)
		s.World.Serve(pushPort, func(conn net.Conn) { servers <- conn; lab.Echo(conn) })
		s.Egress.Start(lab.Settings{"RULES": lab.DefaultDeny(lab.Allow("good.test"), lab.Allow("other.test"))})
		s.resolves(f, "good.test", f.good)
		s.resolves(f, "other.test", f.other)
		keptTCP, keptUDP := s.Pod.Open("tcp", f.good, 443), s.Pod.Open("udp", f.good, lab.UDPPort)
		upload, download, udp := s.Pod.Open("tcp", f.other, 443), s.Pod.Open("tcp", f.other, pushPort), s.Pod.Open("udp", f.other, lab.UDPPort)
		server, along := <-servers, s.World.Datagrams(f.other)[0]
		arrives := func(text string) (overTCP, overUDP bool) {
			_, _ = server.Write([]byte(text)) // a failure shows as nothing arriving
			s.World.Push(along, text)
			return download.Receives(text), udp.Receives(text)
		}

		s.call(http.MethodDelete, []string{"other.test"}).OK()
		s.Pod.Dropped(f.other, 443)
		s.Pod.Passes(f.good, 443)
		upload.Continues()
		s.Eventually("the server's data still arrives", func() bool {
			overTCP, overUDP := arrives("before")
			return overTCP && overUDP
		})

		s.replies(s.dropping(http.MethodPatch, []lab.Rule{lab.Deny("other.test")}),
			`{"status":"ok","mode":"enforcing","enforcementMode":"dns+nft","droppedEstablished":2}`)
		// The far end speaks first: that must not turn the flows into inbound ones.
		if overTCP, overUDP := arrives("after"); overTCP || overUDP {
			s.t.Errorf("data arrived after the drop: TCP %t, UDP %t", overTCP, overUDP)
		}
		s.call(http.MethodPatch, []lab.Rule{lab.Allow("unrelated.test")}).OK()
		s.Egress.Restart()
		s.call(http.MethodPut, onlyGood).OK()
		for _, flow := range []*lab.Flow{upload, download, udp} {
			flow.Ended()
		}
		keptTCP.Continues()
		keptUDP.Continues()
	})
}

// dialMarked opens a TCP connection as the sidecar's own sockets do.
func (s sidecar) dialMarked(address string, port int, wait time.Duration) error {
	dialer := &net.Dialer{Timeout: wait, Control: func(_, _ string, socket syscall.RawConn) (err error) {
		_ = socket.Control(func(fd uintptr) { err = syscall.SetsockoptInt(int(fd), syscall.SOL_SOCKET, syscall.SO_MARK, 1) })
		return err
	}}
	conn, err := s.Pod.DialWith(s.t.Context(), dialer, "tcp", lab.HostPort(address, port))
	if err == nil {
		conn.Close()
	}
	return err
}

func TestMarkedTrafficObeysTheOverlay(t *testing.T) {
	t.Parallel()
	s := start(t, onlyGood)
	for _, f := range families {
		must(t, s.dialMarked(f.other, 443, lab.Patience))
		must(t, s.dialMarked(f.good, 8443, lab.Patience))
	}
	s.ConfigMap.Apply(lab.Rules{lab.DenyAlways: "192.0.2.0/24\n" + lab.Other + "\n" + lab.Other6, lab.PortCap: "443\n853"})
	s.Pod.Resolves("good.test", lab.Web)
	must(t, s.dialMarked(lab.Resolver1, 53, lab.Patience))
	for _, to := range []struct {
		address string
		port    int
	}{{lab.Other, 443}, {lab.Other6, 443}, {lab.Web, 8443}, {lab.Web6, 8443}, {lab.Web, 853}, {lab.Resolver1, 443}, {lab.Resolver2, 53}} {
		if s.dialMarked(to.address, to.port, lab.Silence) == nil {
			t.Errorf("a marked socket reached %v", to)
		}
	}
}
