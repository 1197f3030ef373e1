//go:build memory

package memory

import (
	"fmt"
	"testing"

	"fastlet-egress/verify/lab"
)

func TestAMillionEntriesAreLoadedReplacedAndRestored(t *testing.T) {
	const half = 500_000
	revision := func(version int) lab.Rules {
		rules := withFeed(feed(half, func(n int) string { return address(version*half + n) }))
		rules[feedKey+".names"] = feed(half, func(n int) string { return fmt.Sprintf("0.0.0.0 host%d.example%d.test", n, version) })
		return rules
	}
	p := startPod(t)
	open := p.activate(p.Sandbox("open"), lab.DefaultAllow())
	open.Passes(lab.Other, 443)
	for version := range 2 {
		if !p.publish(revision(version)) {
			t.Fatalf("version %d was refused", version)
		}
	}
	p.checkSurvives()
	open.Dropped(lab.Other, 443)
	open.NXDomain("host7.example1.test")
	open.Passes(lab.Web, 443)
}
