// Package lab builds a Fastlet pod, its sandboxes and a small internet in
// throwaway network namespaces, and runs the real egress binary in the pod.
//
//	Sandbox 172.30.0.N ── fsb0 [Pod: egress] eth0 ── [World: resolvers, origins]
//
// A test package starts with
//
//	func TestMain(m *testing.M) { lab.Main(m) }
//
// and a test, which may be parallel, reads like
//
//	l := lab.New(t)
//	l.World.Zone.Add("a.test", lab.Web)
//	l.Egress.Start()
//	box := l.Sandbox("a").Activate(lab.DefaultDeny(lab.Allow("a.test")))
//	box.Dropped(lab.Web, 443)
//	box.Resolves("a.test", lab.Web)
//	box.Passes(lab.Web, 443)
//
// Addresses are strings here because they go into policies, rule files and
// command lines as often as into sockets. A method that returns no error stops
// the test when it fails, so call it from the test's own goroutine. The test's
// cleanup stops every process, socket and goroutine that the lab started.
package lab

import (
	"crypto/x509"
	"net/netip"
	"os"
	"path/filepath"
	"sync"
	"testing"
	"time"
)

// Addresses in the lab. The World answers on all but the first three.
const (
	Gateway     = "172.30.0.1" // unless SlotRange is given
	PodAddress  = "192.0.2.2"
	PodAddress6 = "2001:db8::2"

	Resolver1 = "192.0.2.53" // the daemon's upstream
	Resolver2 = "192.0.2.54"
	Web       = "203.0.113.10"
	Web2      = "203.0.113.11"
	Other     = "198.51.100.20"
	Cluster   = "10.96.0.10"    // an internal service
	LinkLocal = "169.254.10.10" // stands in for the metadata service
	Web6      = "2001:db8:1::10"
	Other6    = "2001:db8:1::20"
)

// Names in the pod.
const (
	Bridge = "fsb0"
	Table  = "opensandbox-fast-sandbox"
)

// GatewayMAC is the address of the bridge, as it stands in a frame.
const GatewayMAC = "\x02\x00\x00\x00\x00\x01"

// Silence is how long nothing must arrive for a packet to count as dropped.
const Silence = 250 * time.Millisecond

// Patience bounds the wait for what should happen, on a very busy machine too.
// It is 20 s, or the duration in LAB_PATIENCE, which emulated guests need.
var Patience = func() time.Duration {
	if patience, err := time.ParseDuration(os.Getenv("LAB_PATIENCE")); err == nil {
		return patience
	}
	return 20 * time.Second
}()

// T is what the lab needs of a testing.TB. Programs get one from Program.
type T interface {
	Helper()
	Cleanup(func())
	Failed() bool
	Logf(format string, args ...any)
	Errorf(format string, args ...any)
	Fatalf(format string, args ...any)
	Skipf(format string, args ...any)
}

// Lab is one pod and its surroundings. Labs share nothing.
type Lab struct {
	Pod       *Host
	World     *World
	Egress    *Daemon
	ConfigMap *ConfigMap
	API       *Client // the daemon's API, from inside the pod
	Metrics   *Client // its metrics and probe listener
	Dir       string  // scratch space that goes with the lab

	// The CAs that the hosts trust: the World's, and those given to Trust.
	Roots     *x509.CertPool
	RootsFile string

	t      T
	layout layout

	mu        sync.Mutex
	slots     map[netip.Addr]bool
	hasBridge bool
	fences    int
}

// An Option changes how the pod's network is laid out.
type Option func(*layout)

type layout struct {
	slots              netip.Prefix
	routed, lateBridge bool
	ipv6               bool
	brNetfilter        *bool // nil: on if the kernel has it
}

// Routed gives each slot a routed veth, with no bridge.
func Routed() Option { return func(c *layout) { c.routed = true } }

// BrNetfilter says whether bridged packets visit the IP hooks. By default they
// do where the kernel can.
func BrNetfilter(on bool) Option { return func(c *layout) { c.brNetfilter = &on } }

// LateBridge leaves the bridge to be made with the first slot, as the Fastlet does.
func LateBridge() Option { return func(c *layout) { c.lateBridge = true } }

// IPv6 gives the pod an IPv6 address and route to the World.
func IPv6() Option { return func(c *layout) { c.ipv6 = true } }

// SlotRange replaces 172.30.0.0/24. A bridge holds at most 1,023 slots.
func SlotRange(cidr string) Option {
	return func(c *layout) { c.slots = netip.MustParsePrefix(cidr).Masked() }
}

// New builds a lab. The daemon is not started, and the rules folder is empty.
func New(t T, options ...Option) *Lab {
	t.Helper()
	l := &Lab{t: t, slots: map[netip.Addr]bool{}}
	l.layout.slots = netip.MustParsePrefix("172.30.0.0/24")
	for _, option := range options {
		option(&l.layout)
	}
	var err error
	l.Dir, err = os.MkdirTemp("", "lab")
	l.must(err)
	t.Cleanup(func() { os.RemoveAll(l.Dir) })

	l.Pod = l.newHost("pod", Resolver1)
	outside := l.newHost("world", Resolver1)
	l.wirePod(outside)
	l.World = newWorld(outside)
	l.Roots, l.RootsFile = x509.NewCertPool(), filepath.Join(l.Dir, "roots.pem")
	l.Trust(l.World.CA.File)
	l.ConfigMap = newConfigMap(l)
	l.API, l.Metrics = l.Pod.Client("127.0.0.1:18080"), l.Pod.Client("127.0.0.1:18081")
	l.Egress = newDaemon(l)
	return l
}

// EachLayout runs test in parallel on every kind of pod network.
func EachLayout(t *testing.T, test func(*testing.T, *Lab)) {
	for name, option := range map[string]Option{
		"br_netfilter_on":  BrNetfilter(true),
		"br_netfilter_off": BrNetfilter(false),
		"late_bridge":      LateBridge(),
		"routed":           Routed(),
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, New(t, option))
		})
	}
}

// Gateway is the pod's address in the slot range.
func (l *Lab) Gateway() string { return l.layout.slots.Addr().Next().String() }

// Eventually waits until holds returns true, and stops the test if it never does.
func (l *Lab) Eventually(what string, holds func() bool) {
	l.t.Helper()
	if !poll(holds) {
		l.t.Fatalf("not within %v: %s", Patience, what)
	}
}

// Nft runs the nft command in the pod and returns what it prints.
func (l *Lab) Nft(args ...string) string {
	l.t.Helper()
	return l.Pod.MustRun("nft", args...)
}

// Ruleset lists the daemon's inet table.
func (l *Lab) Ruleset() string {
	l.t.Helper()
	return l.Nft("list", "table", "inet", Table)
}

func poll(holds func() bool) bool {
	deadline := time.Now().Add(Patience)
	for pause := time.Millisecond; !holds(); pause = min(2*pause, 25*time.Millisecond) {
		if time.Now().After(deadline) {
			return false
		}
		time.Sleep(pause)
	}
	return true
}

func (l *Lab) must(err error) {
	l.t.Helper()
	if err != nil {
		l.t.Fatalf("lab: %v", err)
	}
}
