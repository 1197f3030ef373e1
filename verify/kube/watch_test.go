//go:build kube

package kube_test

import (
	"net/http"
	"os"
	"strings"
	"testing"
	"time"

	"fastlet-egress/verify/lab"
)

// One cluster serves all the steps, as each start of the API server takes seconds.
func TestWatch(t *testing.T) {
	t.Parallel()
	c := newCluster(t)
	c.deployWatchingPool()
	c.addFeeds()
	c.World.Zone.Add("listed.test", lab.Web2)
	c.Egress.Start()
	c.awaitWatched(2)
	box := c.Sandbox("a").Activate(lab.DefaultAllow())

	c.editsChangePackets(box)
	c.refusalLeavesOneEvent(box)
	c.deletionKeepsRules(box)
	c.outageKeepsRules(box)
}

func (c *cluster) editsChangePackets(box *lab.Sandbox) {
	box.Passes(lab.Web, 443)
	box.Dropped(lab.Cluster, 443)
	var stored time.Time
	c.enforced(func() {
		c.edit(lab.Rules{lab.DenyAlways: lab.Web})
		stored = time.Now()
	})
	c.t.Logf("enforced %v after kubectl returned", time.Since(stored))
	box.Dropped(lab.Web, 443)
	box.Passes(lab.Cluster, 443)

	box.Resolves("listed.test", lab.Web2)
	box.Passes(lab.Other, 443)
	feeds := c.kubectl("create", "configmap", "feeds", "--dry-run=client", "--output", "yaml",
		"--from-file", c.gzipFile("deny.always.hosts", "0.0.0.0 listed.test\n"), "--from-literal", "deny.always="+lab.Other)
	if !strings.Contains(feeds, "binaryData:") {
		c.t.Fatalf("the feed is not binary:\n%s", feeds)
	}
	c.enforced(func() { c.kubectl("replace", "--filename", writeFile(c.t, c.Dir, "feeds.yaml", feeds)) })
	box.NXDomain("listed.test")
	box.Dropped(lab.Other, 443)
	box.Dropped(lab.Web, 443)
}

func (c *cluster) refusalLeavesOneEvent(box *lab.Sandbox) {
	awaitEvents := func(count int) {
		c.t.Helper()
		c.Eventually("the Events are there", func() bool {
			var events struct{ Items []any }
			c.get(&events, "events", "--field-selector", "type=Warning,reason=RulesRefused")
			return len(events.Items) == count
		})
	}
	c.edit(lab.Rules{lab.DenyAlways: "# ours\n10.0.0.0/33\n"})
	awaitEvents(1)
	described := c.kubectl("describe", "configmap", rulesName)
	if _, events, _ := strings.Cut(described, "Events:"); !strings.Contains(events, `deny.always:2: "10.0.0.0/33"`) {
		c.t.Errorf("kubectl describe shows no cause:\n%s", described)
	}
	box.Dropped(lab.Web, 443)

	// A start stands for every other pod that meets the same revision.
	c.Egress.Restart()
	c.Egress.WaitLog("starting with the stored copy")
	box.Activate(lab.DefaultAllow())
	awaitEvents(1)
	if failed := c.Egress.LogLines("cannot leave an Event"); len(failed) > 0 {
		c.t.Error(failed)
	}
	c.edit(lab.Rules{lab.DenyAlways: "https://a.test\n"})
	awaitEvents(2)
	c.enforced(func() { c.edit(lab.Rules{lab.DenyAlways: ""}) })
	box.Passes(lab.Web, 443)
}

func (c *cluster) deletionKeepsRules(box *lab.Sandbox) {
	c.kubectl("delete", "configmap", "feeds")
	c.awaitWatched(1)
	c.enforced(func() { c.edit(lab.Rules{lab.DenyAlways: lab.Web}) })
	box.Dropped(lab.Web, 443)
	box.Dropped(lab.Other, 443)
	c.enforced(func() { c.kubectl("create", "configmap", "feeds") })
	box.Passes(lab.Other, 443)
}

func (c *cluster) outageKeepsRules(box *lab.Sandbox) {
	rulesHold := func() {
		c.t.Helper()
		box.Passes(lab.Other, 443)
		box.Dropped(lab.Web, 443)
	}
	c.stopAPI()
	c.awaitWatched(0)
	rulesHold()
	c.Metrics.Get("/readyz").OK()
	c.Egress.Restart()
	box.Activate(lab.DefaultAllow())
	rulesHold()

	c.startAPI()
	c.awaitWatched(2)
	c.enforced(func() { c.edit(lab.Rules{lab.DenyAlways: lab.Web2}) })
	box.Passes(lab.Web, 443)
	box.Dropped(lab.Web2, 443)

	// A new pod has neither a table nor stored rules.
	c.stopAPI()
	c.Egress.Stop()
	c.Nft("delete table inet " + lab.Table + "; delete table bridge " + lab.Table)
	must(c.t, os.RemoveAll(c.Egress.Settings["POLICY_DIR"]))
	box.Passes(lab.Web2, 443)
	c.Egress.Launch()
	c.Egress.WaitLog("no operator rules yet")
	c.Metrics.Get("/readyz").Want(http.StatusServiceUnavailable)
	box.Dropped(lab.Web, 443)

	c.startAPI()
	c.Eventually("egress is ready", func() bool {
		return c.Metrics.Get("/readyz").Status == http.StatusOK && c.API.Get("/healthz").Status == http.StatusOK
	})
	box.Activate(lab.DefaultAllow())
	box.Passes(lab.Web, 443)
	box.Dropped(lab.Web2, 443)
}
