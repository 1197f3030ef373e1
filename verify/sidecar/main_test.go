// Package sidecar tests the sidecar profile through the real daemon and kernel.
// The lab's pod is the workload.
package sidecar

import (
	"encoding/json"
	"net/http"
	"reflect"
	"slices"
	"testing"

	"github.com/miekg/dns"

	"fastlet-egress/verify/lab"
)

func TestMain(m *testing.M) { lab.Main(m) }

const (
	table     = "opensandbox"
	modeDNS   = "dns"
	modeNFT   = "dns+nft"
	modeProxy = "dns+nft+proxy"
)

// family holds the addresses of good.test and other.test, and the pod's own.
type family struct {
	name             string
	kind             uint16
	good, other, pod string
	loopback         string
}

var families = []family{
	{"IPv4", dns.TypeA, lab.Web, lab.Other, lab.PodAddress, "127.0.0.1"},
	{"IPv6", dns.TypeAAAA, lab.Web6, lab.Other6, lab.PodAddress6, "::1"},
}

var (
	onlyGood  = lab.DefaultDeny(lab.Allow("good.test"))
	everyName = lab.DefaultDeny(lab.Allow("*.test"))
)

// sidecar is a dual-stack lab in which good.test and evil.test share their addresses.
type sidecar struct {
	*lab.Lab
	t *testing.T
}

func newSidecar(t *testing.T) sidecar {
	t.Helper()
	l := lab.New(t, lab.IPv6(), lab.LateBridge())
	l.World.Zone.Add("good.test", lab.Web, lab.Web6)
	l.World.Zone.Add("evil.test", lab.Web, lab.Web6)
	l.World.Zone.Add("other.test", lab.Other, lab.Other6)
	l.Egress.Capabilities = lab.NetAdminOnly
	l.Egress.Settings["PROFILE"] = "sidecar"
	return sidecar{l, t}
}

func start(t *testing.T, policy string, settings ...lab.Settings) sidecar {
	t.Helper()
	s := newSidecar(t)
	s.Egress.Start(append(settings, lab.Settings{"RULES": policy})...)
	return s
}

// eachFamily runs test in parallel, each time in a lab whose daemon has not started.
func eachFamily(t *testing.T, test func(sidecar, family)) {
	t.Parallel()
	for _, f := range families {
		t.Run(f.name, func(t *testing.T) {
			t.Parallel()
			test(newSidecar(t), f)
		})
	}
}

func (s sidecar) resolves(f family, name, address string) {
	s.t.Helper()
	if got := s.Pod.Ask("udp", lab.Query(name, f.kind)); !slices.Equal(got.Addresses(), []string{address}) {
		s.t.Fatalf("%s: got %s %v, want %s", name, got.Code(), got.Addresses(), address)
	}
}

func (s sidecar) call(method string, body any) lab.Reply { return s.API.Call(method, "/policy", body) }

func (s sidecar) dropping(method string, body any) lab.Reply {
	return s.API.Call(method, "/policy?dropEstablished=true", body)
}

// replies stops the test unless the reply is a 200 with exactly this JSON.
func (s sidecar) replies(reply lab.Reply, body string) {
	s.t.Helper()
	var got, want any
	reply.OK().Decode(&got)
	must(s.t, json.Unmarshal([]byte(body), &want))
	if !reflect.DeepEqual(got, want) || reply.Header.Get("Content-Type") != "application/json" {
		s.t.Fatalf("got %v as %s, want %s", reply, reply.Header.Get("Content-Type"), body)
	}
}

func (s sidecar) hasPolicy(policy string) {
	s.t.Helper()
	var got struct{ Policy any }
	var want any
	reply := s.call(http.MethodGet, nil).OK()
	reply.Decode(&got)
	must(s.t, json.Unmarshal([]byte(policy), &want))
	if !reflect.DeepEqual(got.Policy, want) {
		s.t.Fatalf("got %v, want the policy %s", reply, policy)
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
