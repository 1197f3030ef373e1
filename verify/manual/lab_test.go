package manual

import (
	"strings"
	"testing"

	"fastlet-egress/verify/lab"
)

func TestTheLabExampleIsTheOneThatRuns(t *testing.T) {
	t.Parallel()
	sources := readFile(t, "verify/manual/main_test.go") + readFile(t, "verify/manual/lab_test.go")
	for part := range strings.SplitSeq(readPage(t, "docs/testing.md").example(t, "The lab", "go"), "\n\n") {
		if !strings.Contains(sources, part) {
			t.Errorf("docs/testing.md shows code that this package lacks:\n%s", part)
		}
	}
}

func TestOperatorDenyWins(t *testing.T) {
	t.Parallel()
	l := lab.New(t)
	l.World.Zone.Add("a.test", lab.Web)
	l.Egress.Start()
	box := l.Sandbox("a").Activate(lab.DefaultDeny(lab.Allow("a.test")))
	box.Resolves("a.test", lab.Web)
	box.Passes(lab.Web, 443)

	l.ConfigMap.Apply(lab.Rules{lab.DenyAlways: "a.test"})
	box.NXDomain("a.test")
	box.Dropped(lab.Web, 443)
}
