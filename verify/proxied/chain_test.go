package proxied

import (
	"bufio"
	"crypto/tls"
	"io"
	"net"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"

	"fastlet-egress/verify/lab"
)

const (
	companyName, companyAddress, companyPort = "proxy.corp.test", "198.51.100.200", 3128
	companyPassword                          = "Basic eDp5"
)

// companyProxy is a forward proxy in the World, on every address there.
type companyProxy struct {
	mu       sync.Mutex
	targets  []string
	refusing bool
}

// serveCompanyProxy sets the daemon up to use the proxy. The scheme is http or https.
func serveCompanyProxy(l *lab.Lab, scheme string) *companyProxy {
	p := &companyProxy{}
	l.World.Zone.Add(companyName, companyAddress)
	for _, name := range []string{"a.test", "evil.test", "git.corp.test"} {
		l.World.Zone.Add(name, lab.Web)
	}
	l.World.Serve(companyPort, func(conn net.Conn) {
		if scheme == "https" {
			conn = tls.Server(conn, l.World.CA.ServerConfig())
		}
		p.tunnel(l, conn)
	})
	l.Egress.Settings["UPSTREAM_PROXY"] = scheme + "://" + lab.HostPort(companyName, companyPort)
	l.Egress.Settings["UPSTREAM_PROXY_AUTH"] = companyPassword
	l.Egress.Settings["MITMPROXY_UPSTREAM_EXTRA_CA"] = l.World.CA.File
	return p
}

func (p *companyProxy) tunnel(l *lab.Lab, conn net.Conn) {
	request, err := http.ReadRequest(bufio.NewReader(conn))
	if err != nil {
		return
	}
	p.mu.Lock()
	p.targets = append(p.targets, request.RequestURI)
	refusing := p.refusing || request.Header.Get("Proxy-Authorization") != companyPassword
	p.mu.Unlock()
	host, port, _ := net.SplitHostPort(request.RequestURI)
	if net.ParseIP(host) == nil {
		host = lab.Web
	}
	if refusing {
		_, _ = io.WriteString(conn, "HTTP/1.1 407 No\r\n\r\n") // the client's result shows a failure
		return
	}
	origin, err := l.World.DialContext(request.Context(), "tcp", net.JoinHostPort(host, port))
	if err != nil {
		return
	}
	_, _ = io.WriteString(conn, "HTTP/1.1 200 OK\r\n\r\n")
	var upload sync.WaitGroup
	upload.Go(func() {
		_, _ = io.Copy(origin, conn)
		origin.Close()
	})
	_, _ = io.Copy(conn, origin)
	conn.Close()
	upload.Wait()
}

func (p *companyProxy) setRefusing(refusing bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.refusing = refusing
}

// want compares the targets since the last call.
func (p *companyProxy) want(t *testing.T, targets ...string) {
	t.Helper()
	p.mu.Lock()
	defer p.mu.Unlock()
	if !slices.Equal(p.targets, targets) {
		t.Errorf("the company's proxy was asked for %q, want %q", p.targets, targets)
	}
	p.targets = nil
}

// directPorts lists the ports of the origins' connections that came straight from the pod.
func directPorts(l *lab.Lab) (ports []int) {
	for _, arrival := range l.World.Connections() {
		if arrival.From.Addr().String() == lab.PodAddress {
			ports = append(ports, int(arrival.To.Port()))
		}
	}
	return ports
}

// eachChainedProfile gives the test a function that starts the daemon and returns the host with the policy.
func eachChainedProfile(t *testing.T, test func(t *testing.T, l *lab.Lab, start func(policy string) *lab.Host)) {
	t.Run("fast-sandbox", func(t *testing.T) {
		t.Parallel()
		l := lab.New(t)
		test(t, l, func(policy string) *lab.Host {
			l.Egress.Start()
			return l.Sandbox("a").Activate(policy).Host
		})
	})
	t.Run("sidecar", func(t *testing.T) {
		t.Parallel()
		l := lab.New(t, lab.LateBridge())
		test(t, l, func(policy string) *lab.Host {
			l.Egress.Start(lab.Settings{"PROFILE": "sidecar", "RULES": policy})
			return l.Pod
		})
	})
}

func TestAllowedWebTrafficLeavesThroughTheChainedProxy(t *testing.T) {
	t.Parallel()
	for _, scheme := range []string{"http", "https"} {
		t.Run(scheme, func(t *testing.T) {
			t.Parallel()
			eachChainedProfile(t, func(t *testing.T, l *lab.Lab, start func(string) *lab.Host) {
				company := serveCompanyProxy(l, scheme)
				l.Egress.Settings["MITMPROXY_EXTRA_PORTS"] = "8443"
				l.ConfigMap.Publish(lab.Rules{lab.DenyAlways: companyAddress, lab.PortCap: "25\n80\n443\n8443"}) // neither binds the daemon
				host := start(lab.DefaultDeny(lab.Allow("a.test"), lab.Allow(lab.Other)))
				l.Egress.WaitLog("credential proxy: upstream proxy chaining enabled")

				host.Dropped(lab.Web, 443)
				if reply := host.Get("https://a.test/bytes/3000000").OK(); len(reply.Body) != 3000000 {
					t.Errorf("the download has %d bytes", len(reply.Body))
				}
				host.Served("a.test", lab.Web, 80)
				host.Served("a.test", lab.Web, 8443)
				company.want(t, "a.test:443", "a.test:80", "a.test:8443")

				// The lease opens the address to any name, as before, but the proxy must not be asked for that name.
				host.Served("evil.test", lab.Web, 443)
				host.Passes(lab.Other, 443)
				company.want(t, lab.Web+":443", lab.Other+":443")

				host.Passes(lab.Web, 25)
				company.setRefusing(true)
				host.Rejected("a.test", lab.Web, 80)
				l.Egress.WaitLog("407 Proxy Authentication Required")
				l.API.Get("/healthz").OK()
				if got := directPorts(l); !slices.Equal(got, []int{25}) || strings.Contains(l.Egress.FullLog(), "eDp5") {
					t.Errorf("direct connections to the ports %v, or the password is in the log", got)
				}
			})
		})
	}
}

func TestOnlyTheBypassListIsDialledDirectly(t *testing.T) {
	t.Parallel()
	eachChainedProfile(t, func(t *testing.T, l *lab.Lab, start func(string) *lab.Host) {
		company := serveCompanyProxy(l, "http")
		l.Egress.Settings["UPSTREAM_PROXY_BYPASS"] = "*.corp.test," + lab.Web2
		host := start(lab.DefaultAllow())
		host.Resolves("git.corp.test", lab.Web)
		host.Served("git.corp.test", lab.Web, 443)
		host.Served("a.test", lab.Web2, 80)
		company.want(t)

		// A listed name does not take a connection to any other address past the proxy.
		host.Session("git.corp.test", lab.Other, 443).Close()
		if l.World.Dialled(lab.Other) {
			t.Error("an address that is not the name's was dialled")
		}
	})
}

func TestNoSandboxReachesTheChainedProxy(t *testing.T) {
	t.Parallel()
	for _, mode := range []string{"dns+nft", "dns+nft+proxy"} {
		t.Run(mode, func(t *testing.T) {
			t.Parallel()
			eachChainedProfile(t, func(t *testing.T, l *lab.Lab, start func(string) *lab.Host) {
				const newAddress = "198.51.100.201"
				company := serveCompanyProxy(l, "http")
				l.World.Zone.AddTTL(companyName, 1, companyAddress)
				l.Egress.Settings["MODE"] = mode
				l.ConfigMap.Publish(lab.Rules{lab.AllowAlways: "198.51.100.0/24\n" + companyName})
				host := start(lab.DefaultAllow(lab.Deny("evil.test")))
				for _, port := range []int{companyPort, 443, 25} {
					host.Dropped(companyAddress, port)
				}
				host.DroppedUDP(companyAddress, lab.UDPPort)
				_, _ = host.Visit(companyName, lab.Web, 8080) // a relay by name; the World's record decides
				company.want(t)
				if l.World.Dialled(companyAddress) {
					t.Error("a relay was dialled to the company's proxy")
				}

				if mode == "dns+nft" { // once is enough, as it waits for the next lookup
					host.Passes(newAddress, 25)
					l.World.Zone.Add(companyName, newAddress)
					l.Eventually("the new address is closed", func() bool { return host.TCP(newAddress, 25) == lab.Dropped })
					host.Dropped(companyAddress, 25)
					host.Served("a.test", lab.Web, 443)
				}
			})
		})
	}
}

func TestAChainedProxyWithNoAddressStopsTheStart(t *testing.T) {
	t.Parallel()
	l := lab.New(t)
	box := l.Sandbox("a")
	box.Passes(lab.Web, 443)
	l.Egress.Launch(lab.Settings{"UPSTREAM_PROXY": "http://nowhere.test"})
	if l.Egress.Wait() != 1 || len(l.Egress.LogLines("UPSTREAM_PROXY", "nowhere.test has no address")) != 1 {
		t.Error("the start did not fail with the cause")
	}
	box.Dropped(lab.Web, 443)
}
