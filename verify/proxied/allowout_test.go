package proxied

import (
	"net/http"
	"strings"
	"testing"

	"github.com/miekg/dns"

	"fastlet-egress/verify/lab"
)

// The dialect brings the proxy with it, whatever the mode.
var defaultMode = lab.Settings{"MODE": lab.Unset}

func (p pod) refusesLookup(box *lab.Sandbox, name string) {
	p.t.Helper()
	if got := box.Lookup(name); got.Rcode != dns.RcodeRefused {
		p.t.Fatalf("%s: %s: got %s, want REFUSED", box.UID, name, got.Code())
	}
}

func TestThreePhasesOnOneSandbox(t *testing.T) {
	t.Parallel()
	p := startPod(t, defaultMode)

	box := p.Sandbox("a").Activate(`{"allow_internet_access":true}`)
	box.Resolves("good.test", lab.Web)
	box.Resolves("other.test", lab.Other)
	box.Served("evil.test", lab.Web, 443)
	good, other := box.Open("tcp", lab.Web, 443), box.Open("tcp", lab.Other, 443)
	goodUDP, otherUDP := box.Open("udp", lab.Web, lab.UDPPort), box.Open("udp", lab.Other, lab.UDPPort)

	box.PutPolicy(`{"allow_out":["good.test"]}`).OK()
	other.Ended()
	otherUDP.Ended()
	good.Continues()
	goodUDP.Continues()
	p.refusesLookup(box, "other.test")
	box.Rejected("evil.test", lab.Web, 443)
	box.Rejected("other.test", lab.Other, 443)
	relay := box.Session("good.test", lab.Web, 443)

	box.PutPolicy(`{"allow_internet_access":false}`).OK()
	relay.WasReset()
	good.Ended()
	goodUDP.Ended()
	p.refusesLookup(box, "good.test")
	box.Dropped(lab.Web, 443)

	box.PutPolicy(`{"allow_internet_access":true}`).OK()
	box.Get("https://other.test/").OK()
	other.Ended()
}

func TestAllowOutDefaultsAndDNS(t *testing.T) {
	t.Parallel()
	p := startPod(t, defaultMode)
	box := p.Sandbox("a").Activate("{}")
	for _, c := range []struct {
		policy                     string
		good, evil, unlisted, byIP bool // the first three resolve; TCP to lab.Other passes
	}{
		{`{"allow_out":[]}`, true, true, true, true},
		{`{"allow_out":null,"deny_out":null,"allow_internet_access":null}`, true, true, true, true},
		{`{"deny_out":["evil.test"]}`, true, false, true, true},
		{`{"deny_out":["198.51.100.0/24"]}`, true, true, true, false},
		{`{"allow_out":["good.test"],"allow_internet_access":true}`, true, false, false, false},
		{`{"allow_out":["*.test"],"deny_out":["EVIL.test."]}`, true, false, true, false},
		{`{"allow_out":["evil.test"],"deny_out":["*.test"]}`, false, false, false, false},
		{`{"allow_out":["198.51.100.0/24"]}`, false, false, false, true},
		{`{"allow_out":["198.51.100.20"],"deny_out":["198.51.100.0/24"]}`, false, false, false, false},
		{`{"allow_out":["good.test:80","198.51.100.20:80"]}`, true, false, false, true},
		{`{"allow_out":["good.test","198.51.100.20"],"allow_internet_access":false}`, false, false, false, true},
		{`{"allow_out":["good.test","192.0.2.53"],"allow_internet_access":false}`, true, false, false, false},
		{`{"allow_out":["good.test","172.30.0.1"],"allow_internet_access":false}`, true, false, false, false},
	} {
		box.PutPolicy(c.policy).OK()
		p.World.Zone.Add("unlisted.test", lab.Web2)
		for name, resolves := range map[string]bool{"good.test": c.good, "evil.test": c.evil, "unlisted.test": c.unlisted} {
			if got, want := box.Lookup(name).Code(), map[bool]string{true: "NOERROR", false: "REFUSED"}[resolves]; got != want {
				t.Errorf("%s: %s gets %s, want %s", c.policy, name, got, want)
			}
		}
		if c.byIP {
			box.Passes(lab.Other, 443)
		} else if got := box.TCP(lab.Other, 443); got != lab.Dropped && got != lab.Reset {
			t.Errorf("%s: TCP to %s: %s", c.policy, lab.Other, got)
		}
	}
}

func TestAllowOutInput(t *testing.T) {
	t.Parallel()
	p := startPod(t, defaultMode)
	const policy = `{"allow_out":["nowhere.test","good.test:8443"],"deny_out":["nor-here.test"]}`
	box := p.Sandbox("a").Activate(policy)
	box.NXDomain("nowhere.test")

	for _, destination := range []string{"", "*", "a.*.test", "https://good.test", "good.test/path", "good.test:0", "good.test:70000", "good.test:http", "10.0.0.0/33", "10.0.0.256", "two words"} {
		for _, list := range []string{"allow_out", "deny_out"} {
			bad := `{"` + list + `":["other.test","` + destination + `"]}`
			box.PutPolicy(bad).Want(http.StatusBadRequest, list+"[1]")
		}
		// A binding keeps an invalid allow rule, with a warning, but never an invalid deny rule.
		box.SetBinding(`{"deny_out":["other.test","`+destination+`"]}`).Want(http.StatusBadRequest, "deny_out[1]")
	}
	box.PutPolicy(`{"allow_out":"good.test"}`).Want(http.StatusBadRequest, "allow_out")
	box.PutPolicy(`{"allow_internet_access":"false"}`).Want(http.StatusBadRequest, "allow_internet_access")
	box.PutPolicy(`{"allow_out":[],"defaultAction":"deny"}`).Want(http.StatusBadRequest, "mixed")
	p.Egress.Restart()
	p.API.Get(box.PolicyPath()).OK(`"revision":1`, policy)
	box.Served("good.test", lab.Web, 443)

	box.PutPolicy(policy).OK("warnings", ":8443")
	box.PutPolicy(`{"allow_out":["good.test"],"deny_out":["0.0.0.0/0"]}`).OK("deny_out covers all of allow_out")
	box.Dropped(lab.Web, 443)
	if got := box.PutPolicy(`{"allow_out":["*.test"],"deny_out":["evil.test"]}`).OK(); strings.Contains(got.Body, "warnings") {
		t.Errorf("a sound policy was warned about: %v", got)
	}
}

func TestAllowOutLeasesEndWithTheirTTLExceptForTCP(t *testing.T) {
	t.Parallel()
	p := startPod(t, defaultMode)
	p.World.Zone.AddTTL("brief.test", 2, lab.Web2)
	p.World.Zone.AddTTL("instant.test", 0, lab.Other)
	box := p.Sandbox("a").Activate(`{"allow_out":["*.test"]}`)

	box.Resolves("instant.test", lab.Other)
	box.DroppedUDP(lab.Other, lab.UDPPort)
	box.Served("instant.test", lab.Other, 443)

	// On a busy machine the lease may be over before it is used.
	p.Eventually("a fresh lease opens UDP", func() bool {
		box.Resolves("brief.test", lab.Web2)
		return box.UDP(lab.Web2, lab.UDPPort) == lab.Passes
	})
	p.World.Zone.AddTTL("steady.test", 4, lab.Web)
	box.Resolves("steady.test", lab.Web)
	udp, ssh := box.Open("udp", lab.Web, lab.UDPPort), box.Open("tcp", lab.Web, lab.BannerPort)
	p.Eventually("the lease runs out, with no grace and under a live TCP flow", func() bool { return box.UDP(lab.Web, lab.UDPPort) == lab.Dropped })
	udp.Ended()
	ssh.Continues()
	box.Passes(lab.Web, lab.BannerPort)
	box.Served("steady.test", lab.Web, 443)

	p.World.Zone.Add("renewed.test", lab.Web)
	box.Resolves("renewed.test", lab.Web)
	udp.Continues()
}

func TestDenyOutClosesTheAddressesOfExactNames(t *testing.T) {
	t.Parallel()
	p := newPod(t)
	p.ConfigMap.Publish(lab.Rules{lab.DenyAlways: "banned.test"})
	p.Egress.Start(defaultMode)
	box := p.Sandbox("a").Activate(`{"deny_out":[]}`)
	udp := box.Open("udp", lab.Web, lab.UDPPort)
	p.World.Zone.AddTTL("evil.test", 1, lab.Web)

	box.PutPolicy(`{"deny_out":["evil.test","*.wild.test","banned.test"]}`).OK()
	p.Eventually("the address is seeded", func() bool { return box.UDP(lab.Web, lab.UDPPort) == lab.Dropped })
	udp.Ended()
	box.Refused(lab.Web, 443)
	box.Refused(lab.Web, lab.BannerPort)
	box.Rejected("evil.test", lab.Other, 443)
	box.Served("good.test", lab.Web, 443)
	box.Served("good.test", lab.Web, 8443)
	p.Sandbox("b").Activate(`{"deny_out":["*.wild.test"]}`).PassesUDP(lab.Web, lab.UDPPort)

	box.PassesUDP(lab.Web2, lab.UDPPort)
	p.World.Zone.Add("evil.test", lab.Web2)
	p.Eventually("asking for the name closes its new address", func() bool {
		p.refusesLookup(box, "evil.test")
		return box.UDP(lab.Web2, lab.UDPPort) == lab.Dropped
	})
	for _, name := range []string{"a.wild.test", "banned.test"} {
		box.Lookup(name)
		box.Rejected(name, lab.Other, 443)
	}
	for _, question := range p.World.Resolver.Questions() {
		if strings.HasSuffix(question.Name, "wild.test") || question.Name == "banned.test" {
			t.Errorf("%s was looked up", question.Name)
		}
	}

	p.ConfigMap.Apply(lab.Rules{})
	box.DroppedUDP(lab.Web2, lab.UDPPort)
	box.PutPolicy(`{"deny_out":["*.wild.test"]}`).OK()
	box.PassesUDP(lab.Web2, lab.UDPPort)
	box.Passes(lab.Web2, 443)
}

func TestAllowOutKeepsInternalAddressesFromTheProxy(t *testing.T) {
	t.Parallel()
	p := startPod(t, defaultMode)
	p.World.Zone.Add("service.test", lab.Cluster)
	box := p.Sandbox("a").Activate(`{"allow_out":["service.test","10.96.0.0/24"]}`)
	session := box.Session("service.test", lab.Cluster, 443)
	box.Passes(lab.Cluster, 8080)

	for _, policy := range []string{`{"deny_out":["evil.test"]}`, `{"allow_out":["service.test"]}`} {
		box.PutPolicy(policy).OK()
		box.Resolves("service.test", lab.Cluster)
		box.Rejected("service.test", lab.Cluster, 443)
		box.Refused(lab.Cluster, 8080)
	}
	session.WasReset()
}

func TestTheOperatorOutranksAllowOut(t *testing.T) {
	t.Parallel()
	p := newPod(t)
	p.ConfigMap.Publish(lab.Rules{lab.DenyAlways: "evil.test\n" + lab.Web2, lab.AllowAlways: "other.test"})
	p.Egress.Start(defaultMode)
	box := p.Sandbox("a").Activate(`{"allow_out":["evil.test","good.test","203.0.113.0/24"],"deny_out":["other.test","198.51.100.0/24"]}`)
	box.Served("good.test", lab.Web, 443)
	box.Rejected("evil.test", lab.Web, 443)
	box.Dropped(lab.Web2, 443)
	box.Get("https://other.test/").OK()

	box.PutPolicy(`{"allow_internet_access":false}`).OK()
	box.Get("https://other.test/").OK()
}
