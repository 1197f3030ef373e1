package e2e

import (
	"bytes"
	"compress/gzip"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"fastlet-egress/verify/lab"
)

func TestKeysComeAndGo(t *testing.T) {
	t.Parallel()
	l := lab.New(t)
	addNames(l)
	noError(t, os.Remove(l.ConfigMap.Dir))
	l.Egress.Start(lab.Settings{"RELOAD_INTERVAL": "50ms"})
	open, named := l.Sandbox("open").Activate(lab.DefaultAllow()), l.Sandbox("named").Activate(lab.DefaultDeny(lab.Allow("a.test")))
	late := l.Sandbox("late")
	late.SetBinding("{}").OK()
	named.Resolves("a.test", lab.Web)
	wantPass(t, tcpTo(open, lab.Other, 443), tcpTo(open, lab.Web, 25), tcpTo(named, lab.Web, 443))

	rules := lab.Rules{lab.DenyAlways: lab.Other + "\nb.test", lab.AllowAlways: lab.Web2, lab.PortCap: "443"}
	l.ConfigMap.Apply(rules)
	late.Hook(lab.DataPlaneReady).OK()
	open.NXDomain("b.test")
	wantPass(t, tcpTo(named, lab.Web2, 443), tcpTo(late, lab.Web2, 443))
	wantDrop(t, tcpTo(open, lab.Other, 443), tcpTo(open, lab.Web, 25), tcpTo(named, lab.Web, 443))

	// Neither the same content nor a bad edit costs a lease.
	named.Resolves("a.test", lab.Web)
	l.ConfigMap.Publish(rules)
	wantText(t, l.ConfigMap.Refuse(lab.Rules{lab.DenyAlways: "# the list\n10.0.0.0/33", lab.AllowAlways: lab.Other}), "deny.always:2")
	wantText(t, l.ConfigMap.Refuse(lab.Rules{lab.PortCap: "443\n\n90-80"}), "reachable.ports.cap:3")
	named.Passes(lab.Web, 443)
	wantDrop(t, tcpTo(open, lab.Other, 443), tcpTo(named, lab.Other, 443))
	l.Metrics.Get("/healthz").OK()
	if l.Metric("egress_overlay_reload_failing") != 1 {
		t.Error("a refused edit does not show in the metrics")
	}

	l.ConfigMap.Apply(lab.Rules{"deny.alway": lab.Other})
	l.Egress.WaitLog("warn", "deny.alway")
	open.Resolves("b.test", lab.Web2)
	wantPass(t, tcpTo(open, lab.Other, 443), tcpTo(open, lab.Web, 25))
	named.Dropped(lab.Web2, 443)
}

func TestPlainFilesAreWatchedToo(t *testing.T) {
	t.Parallel()
	l := started(t, lab.Settings{"RELOAD_INTERVAL": "50ms"})
	box := l.Sandbox("a").Activate(lab.DefaultAllow())
	// The target lies where no watch on the folder sees it change.
	target := filepath.Join(l.Dir, "elsewhere")
	putFile(t, target, "b.test")
	noError(t, os.Symlink(target, filepath.Join(l.ConfigMap.Dir, lab.DenyAlways)))
	l.Eventually("the link is followed", func() bool { return box.Lookup("b.test").Code() == "NXDOMAIN" })
	box.Passes(lab.Web, 443)
	putFile(t, target, "a.test\n"+lab.Web)
	l.Eventually("the tick finds the edit", func() bool { return box.Lookup("a.test").Code() == "NXDOMAIN" })
	box.Dropped(lab.Web, 443) // the kernel came first
}

func TestFeedsAndExtremeRangesReachTheKernel(t *testing.T) {
	t.Parallel()
	l := started(t)
	box := l.Sandbox("a").Activate(lab.DefaultAllow())
	var feed bytes.Buffer
	packer := gzip.NewWriter(&feed)
	for i := range 20000 {
		fmt.Fprintf(packer, "198.18.%d.%d\n", i/100, i%100*2)
	}
	fmt.Fprintln(packer, "a line that means nothing")
	noError(t, packer.Close())
	var ports []string
	for port := 1; port < 3000; port += 2 {
		ports = append(ports, fmt.Sprint(port))
	}
	denied := []probe{
		tcpTo(box, "198.18.0.0", 443), tcpTo(box, "198.18.100.100", 443), tcpTo(box, "198.18.199.198", 443),
		tcpTo(box, "10.0.0.1", 443), tcpTo(box, "203.0.113.200", 443), tcpTo(box, lab.Web, 80), tcpTo(box, lab.Web, 8443),
	}
	wantPass(t, denied...)
	l.ConfigMap.Apply(lab.Rules{
		"deny.always.feed": feed.String(),
		lab.DenyAlways:     "\ufeff0.0.0.0-10.0.0.1 # from the first\r\n203.0.113.200-255.255.255.255\r\n0.0.0.0 a.test\r\n||b.test^\r\n2001:db8::/32\r\n",
		lab.PortCap:        strings.Join(ports, "\n") + "\n65535",
	})
	wantDrop(t, denied...)
	for _, address := range []string{"198.18.100.101", "198.18.199.199", "198.19.0.1", "10.0.0.2", "203.0.113.199"} {
		box.Passes(address, 443)
	}
	for _, name := range []string{"a.test", "b.test", "deep.b.test"} {
		if box.NXDomain(name); l.World.Resolver.Asked(name) > 0 {
			t.Errorf("%s went upstream", name)
		}
	}

	l.ConfigMap.Apply(lab.Rules{lab.DenyAlways: "0.0.0.0/0\n::/0"})
	box.Resolves("a.test", lab.Web)
	box.Dropped(lab.Web, 443)
	l.ConfigMap.Apply(lab.Rules{lab.PortCap: "1-65535"})
	wantPass(t, denied...)
}

func TestADeletedConfigMapKeepsTheRules(t *testing.T) {
	t.Parallel()
	l := started(t)
	box := l.Sandbox("a").Activate(lab.DefaultAllow())
	box.Passes(lab.Other, 443)
	l.ConfigMap.Apply(lab.Rules{lab.DenyAlways: lab.Other})

	wantText(t, l.ConfigMap.Refuse(lab.Rules{}), "has no keys")
	box.Dropped(lab.Other, 443)
	l.Egress.Kill()
	l.Egress.Start()
	box.Activate(lab.DefaultAllow()).Passes(lab.Web, 443)
	box.Dropped(lab.Other, 443)
	if l.Metric("egress_overlay_reload_failing") != 1 {
		t.Error("the missing ConfigMap does not show in the metrics")
	}

	l.ConfigMap.Apply(lab.Rules{lab.DenyAlways: ""})
	box.Passes(lab.Other, 443)
	l.ConfigMap.Apply(lab.Rules{lab.DenyAlways: lab.Other})
	l.ConfigMap.Refuse(lab.Rules{})

	// Without the stored copy, only the kernel's table shows that there were rules.
	l.Egress.Kill()
	noError(t, os.Remove(filepath.Join(l.Egress.StateDir, "overlay.accepted")))
	l.Egress.Launch()
	l.Egress.WaitLog("egress cannot run", "leave one empty key")
	l.Egress.Wait()
	box.Dropped(lab.Other, 443)

	l.ConfigMap.Publish(lab.Rules{lab.DenyAlways: ""})
	l.Egress.Start()
	box.Activate(lab.DefaultAllow()).Passes(lab.Other, 443)

	// Now there are no rules to lose.
	l.Egress.Kill()
	noError(t, os.Remove(filepath.Join(l.Egress.StateDir, "overlay.accepted")))
	l.ConfigMap.Publish(lab.Rules{})
	l.Egress.Start()
}

func TestRulesAcrossARestart(t *testing.T) {
	t.Parallel()
	l := lab.New(t)
	addNames(l)
	box := l.Sandbox("a")
	bad := lab.Rules{lab.DenyAlways: "https://a.test"}
	l.ConfigMap.Publish(bad)
	if l.Egress.Launch(); l.Egress.Wait() == 0 {
		t.Error("a bad first revision is not fatal")
	}
	wantText(t, l.Egress.Log(), "deny.always:1")
	box.Dropped(lab.Web, 443)

	l.ConfigMap.Publish(lab.Rules{lab.DenyAlways: lab.Other})
	l.Egress.Start()
	policy := lab.DefaultDeny(lab.Allow("a.test"), lab.Allow("198.51.100.0/24"))
	box.Activate(policy).Resolves("a.test", lab.Web)
	restartUnder := func(rules lab.Rules) {
		l.Egress.Kill()
		l.ConfigMap.Publish(rules)
		l.Egress.Start()
		box.Activate(policy)
	}
	restartUnder(bad)
	box.Passes(lab.Web, 443)
	box.Dropped(lab.Other, 443)

	kept, forbidden := openFlows(l, box, lab.Web), openFlows(l, box, "198.51.100.21")
	restartUnder(lab.Rules{lab.DenyAlways: "198.51.100.21"})
	box.Passes(lab.Other, 443)
	wantDrop(t, tcpTo(box, lab.Web, 443), tcpTo(box, "198.51.100.21", 443))
	wantOpen(t, l, kept, forbidden)

	box.Resolves("a.test", lab.Web)
	box.AwaitStoredName("a.test")
	restartUnder(lab.Rules{lab.DenyAlways: "198.51.100.21", "drop.established": "true"})
	wantOpen(t, l, kept)
	wantEnded(t, l, forbidden)
}
