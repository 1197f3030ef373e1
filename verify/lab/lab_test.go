package lab_test

import (
	"slices"
	"strings"
	"testing"

	"github.com/miekg/dns"

	"fastlet-egress/verify/lab"
)

func TestMain(m *testing.M) { lab.Main(m) }

// With no daemon everything gets through, so a drop in any other test is the daemon's.
func TestOpenWithoutDaemon(t *testing.T) {
	t.Parallel()
	lab.EachLayout(t, func(t *testing.T, l *lab.Lab) {
		a, b := l.Sandbox("a"), l.Sandbox("b")
		b.ServeEcho(7000)
		l.Pod.ServeEcho(5758)
		for _, address := range []string{lab.Web, lab.Other, lab.Cluster, lab.LinkLocal} {
			if tcp, udp := a.TCP(address, 443), a.UDP(address, lab.UDPPort); tcp != lab.Passes || udp != lab.Passes {
				t.Errorf("%s: TCP %s, UDP %s", address, tcp, udp)
			}
		}
		a.Passes(lab.Web, lab.BannerPort)
		a.Passes(b.IP, 7000)
		a.PassesUDP(b.IP, 7000)
		a.Passes(lab.Gateway, 5758)
		l.Pod.Passes(b.IP, 7000)
		if !a.Pings(lab.Gateway) {
			t.Error("the gateway does not answer ping")
		}
		if from := l.World.Connections()[0].From.Addr().String(); from != lab.PodAddress {
			t.Errorf("the World saw %s, want the pod's address", from)
		}
	})
}

func TestProbesTellOutcomesApart(t *testing.T) {
	t.Parallel()
	l := lab.New(t)
	box := l.Sandbox("a")
	tcp, udp, kept := box.Open("tcp", lab.Web, 443), box.Open("udp", lab.Web, lab.UDPPort), box.Open("tcp", lab.Other, 443)
	along := l.World.Datagrams(lab.Web)[0]
	if l.World.Push(along, "before"); !udp.Receives("before") {
		t.Error("a pushed datagram did not arrive")
	}
	l.Nft(`table ip test { chain forward { type filter hook forward priority 0;
		ip daddr ` + lab.Web + ` drop; ip saddr ` + lab.Web + ` drop; ip daddr ` + lab.Web2 + ` reject; }; }`)
	box.Dropped(lab.Web, 443)
	box.DroppedUDP(lab.Web, lab.UDPPort)
	box.Refused(lab.Web2, 443)
	box.Refused(lab.Other, 9)
	tcp.Ended()
	udp.Ended()
	kept.Continues()
	if l.World.Push(along, "after"); udp.Receives("after") {
		t.Error("a pushed datagram passed the drop rule")
	}
	if got := box.UDP(lab.Other, 9); got != lab.Reset {
		t.Errorf("UDP to a closed port: %s", got)
	}
}

func TestForgedSourceArrives(t *testing.T) {
	t.Parallel()
	l := lab.New(t)
	box := l.Sandbox("a")
	box.AddAddress("10.1.2.3")
	box.UDPFrom("10.1.2.3", lab.Web, lab.UDPPort)
	if got := l.World.Datagrams(lab.Web); len(got) != 1 || got[0].From.Addr().String() != "10.1.2.3" {
		t.Errorf("the World got %v", got)
	}
}

func TestSlots(t *testing.T) {
	t.Parallel()
	lab.EachLayout(t, func(t *testing.T, l *lab.Lab) {
		first, second := l.Sandbox("a"), l.Sandbox("b")
		flow := first.Open("tcp", lab.Web, 443)
		reset := first.Reset("c")
		flow.Continues()
		rebuilt := reset.Rebuild("d")
		flow.Ended()
		rebuilt.ServeEcho(7000)
		l.Pod.Passes(rebuilt.IP, 7000)
		rebuilt.Passes(lab.Web, 443)
		if rebuilt.IP != first.IP || rebuilt.Veth != first.Veth || reset.Fence == first.Fence || second.IP == first.IP {
			t.Errorf("first %+v, second %+v, reset %+v, rebuilt %+v", *first, *second, *reset, *rebuilt)
		}
		rebuilt.Destroy()
		if next := l.Sandbox("e"); next.IP != first.IP {
			t.Errorf("got %s, want the lowest free address %s", next.IP, first.IP)
		}
	})
}

func TestLayouts(t *testing.T) {
	t.Parallel()
	hasBridge := func(l *lab.Lab) bool { return strings.Contains(l.Pod.MustRun("cat", "/proc/net/dev"), lab.Bridge) }
	late, routed := lab.New(t, lab.LateBridge()), lab.New(t, lab.Routed(), lab.SlotRange("10.10.0.0/24"))
	before := hasBridge(late)
	late.Sandbox("a")
	routed.Sandbox("a").Passes(lab.Web, 443)
	if before || !hasBridge(late) || hasBridge(routed) {
		t.Errorf("bridge: late %t and then %t, routed %t", before, hasBridge(late), hasBridge(routed))
	}

	for on, want := range map[bool]lab.Outcome{true: lab.Dropped, false: lab.Passes} {
		l := lab.New(t, lab.BrNetfilter(on))
		a, b := l.Sandbox("a"), l.Sandbox("b")
		b.ServeEcho(7000)
		l.Nft("table ip test { chain forward { type filter hook forward priority 0; policy drop; }; }")
		if got := a.TCP(b.IP, 7000); got != want {
			t.Errorf("br_netfilter %t: sibling traffic %s, want %s", on, got, want)
		}
	}
}

func TestIPv6(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.IPv6())
	l.Pod.Passes(lab.Web6, 443)
	l.Pod.PassesUDP(lab.Other6, lab.UDPPort)
	if got := l.World.Datagrams(lab.Other6); len(got) != 1 {
		t.Errorf("the World got %v", got)
	}
}

func TestResolver(t *testing.T) {
	t.Parallel()
	l := lab.New(t)
	zone, resolver := l.World.Zone, l.World.Resolver
	zone.Add("*.cdn.test", lab.Web, lab.Web2, lab.Web6)
	zone.Alias("www.test", "a.b.cdn.test")
	zone.Set("big.test", slices.Repeat([]string{"big.test. 60 TXT " + strings.Repeat("x", 200)}, 5)...)
	l.Pod.Resolves("WWW.test", lab.Web, lab.Web2)
	l.Pod.NXDomain("cdn.test")
	if big := lab.Query("big.test", dns.TypeTXT); !l.Pod.Ask("udp", big).Truncated || len(l.Pod.Ask("tcp", big).Answer) != 5 {
		t.Error("a big answer should be cut over UDP and whole over TCP")
	}
	resolver.Silence()
	if answer, err := l.Pod.Exchange("udp", lab.Resolver1, lab.Query("www.test", dns.TypeA), lab.Silence); err == nil {
		t.Errorf("a silent resolver answered %v", answer)
	}
	resolver.Resume()
	l.Eventually("both questions are on record", func() bool { return resolver.Asked("www.test") == 2 })
	zone.Delete("www.test")
	l.Pod.NXDomain("www.test")
}

func TestOrigins(t *testing.T) {
	t.Parallel()
	l := lab.New(t)
	l.World.Zone.Add("a.test", lab.Web)
	l.Pod.Get("http://a.test/").OK("a.test at "+lab.Web+":80", "HTTP/1.1")
	l.Pod.Get("https://a.test/").OK("HTTP/2.0")
	if got := l.World.Requests()[1].ServerName; got != "a.test" {
		t.Errorf("server name %q", got)
	}
	if got := len(l.Pod.Get("https://" + lab.Web2 + "/bytes/100000").OK().Body); got != 100000 {
		t.Errorf("got %d bytes", got)
	}
	for flag, want := range map[string]string{"--http1.1": "HTTP/1.1", "--http2": "HTTP/2.0"} {
		if got := l.Pod.MustRun("curl", "-sS", flag, "https://a.test/"); !strings.Contains(got, want) {
			t.Errorf("curl %s: %s", flag, got)
		}
	}
	if got := l.Pod.MustRun("dig", "+short", "a.test"); got != lab.Web+"\n" {
		t.Errorf("dig: %s", got)
	}
}
