package e2e

import (
	"fmt"
	"net/http"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"

	"fastlet-egress/verify/lab"
)

var (
	// What differs between two listings of the same rules.
	fleeting = regexp.MustCompile(`packets \d+ bytes \d+|(timeout|expires) \w+|_[ab]\b|(?s:flags dynamic.*?\n\t\})`)
	objectAt = regexp.MustCompile(`\n\t(chain|set|map|counter) `)
)

// normalised lists both tables, their objects in a fixed order.
func normalised(l *lab.Lab) string {
	var objects []string
	for _, family := range []string{"inet", "bridge"} {
		listing := fleeting.ReplaceAllString(l.Pod.Run("nft", "list", "table", family, lab.Table).Stdout, "")
		for _, object := range objectAt.Split(strings.TrimSuffix(listing, "}\n"), -1) {
			objects = append(objects, strings.Join(strings.Fields(object), " "))
		}
	}
	slices.Sort(objects)
	return strings.Join(objects, "\n")
}

func TestDriftIsRepaired(t *testing.T) {
	t.Parallel()
	l := lab.New(t)
	addNames(l)
	l.ConfigMap.Publish(lab.Rules{lab.DenyAlways: "198.18.0.0/24", lab.PortCap: "443"})
	l.Egress.Start()
	box := l.Sandbox("a").Activate(lab.DefaultDeny(lab.Allow("a.test"), lab.Allow("198.18.0.0/16")))
	box.Resolves("a.test", lab.Web)
	flows := openFlows(l, box, lab.Web)
	want := normalised(l)

	names := strings.NewReplacer("INET", "inet "+lab.Table, "BRIDGE", "bridge "+lab.Table, "BOX", box.IP, "OTHER", lab.Other)
	for _, change := range []string{
		"delete table INET",
		"delete table BRIDGE",
		"flush table INET",
		"flush table BRIDGE",
		"add table INET { flags dormant; }",
		"add table BRIDGE { flags dormant; }",
		"flush chain INET subj_s_a",
		"insert rule INET dispatch accept",
		"insert rule BRIDGE forward accept",
		"add chain INET forward { policy accept; }",
		"add chain INET input { policy drop; }",
		"flush chain INET forward; delete chain INET forward",
		"rename chain INET subj_s_a renamed",
		"add chain INET theirs { type filter hook forward priority -5; policy drop; }",
		"add element INET leases_v4 { BOX . OTHER }",
		"add element INET subj_s_a_allow_v4 { OTHER }",
		"flush set INET leases_v4",
		"flush set INET subj_s_a_deny_v4",
		"flush map INET subjects",
		"add element INET subjects { * : accept }",
		"add element INET zones { * : accept }",
		"add quota INET theirs { over 1 mbytes }; add map INET quotas { type ipv4_addr : quota; elements = { BOX : theirs } }",
		"delete table INET; add table INET; add set INET revisions { type inet_service; }; add chain INET forward",
	} {
		if strings.Contains(change, "BRIDGE") && lab.Lacks("bridge") || strings.Contains(change, "zones") && lab.Lacks("zones") {
			continue
		}
		before := l.Metric("egress_nftables_drift_total")
		l.Egress.LogAfter(func() { l.Nft(names.Replace(change)) }, "rules rebuilt")
		l.Eventually("the tables are as they were before "+change, func() bool { return normalised(l) == want })
		if l.Metric("egress_nftables_drift_total") == before {
			t.Errorf("%q is not counted", change)
		}
		wantOpen(t, l, flows)
		box.Passes(lab.Web, 443)
	}
	l.Egress.WaitLog("drift", `process \"nft\"`)
	wantDrop(t, tcpTo(box, lab.Other, 443), tcpTo(box, "198.18.0.1", 443), tcpTo(box, lab.Web, 80))

	// Other people's tables and our own work are no drift.
	rebuilds := l.Metric("egress_nftables_rebuilds_total")
	l.Nft("add table inet theirs; add table ip " + lab.Table)
	l.ConfigMap.Apply(lab.Rules{lab.DenyAlways: ""})
	box.PutPolicy(lab.DefaultAllow()).OK()
	box.Passes(lab.Other, 443)
	if now := l.Metric("egress_nftables_rebuilds_total"); now != rebuilds {
		t.Errorf("%v needless rebuilds", now-rebuilds)
	}

	l.Egress.LogAfter(func() { l.Nft("flush ruleset") }, "rules rebuilt")
	wantText(t, l.Ruleset(), "chain subj_s_a")
}

// Flushing so large a set raises more events than the daemon's socket holds.
func TestAFlushedFeedIsFilledAgain(t *testing.T) {
	t.Parallel()
	l := lab.New(t)
	var feed strings.Builder
	for i := range 100_000 {
		fmt.Fprintf(&feed, "10.%d.%d.%d\n", 1+i>>15, byte(i>>7), byte(i<<1))
	}
	l.ConfigMap.Publish(lab.Rules{lab.DenyAlways: lab.Other, "deny.always.feed": feed.String()})
	l.Egress.Start()
	box := l.Sandbox("a").Activate(lab.DefaultAllow())
	const denied, between = "10.2.0.2", "10.2.0.3"
	flows := openFlows(l, box, between)

	var flushes []string
	for _, set := range regexp.MustCompile(`set (\w*deny\w*) `).FindAllStringSubmatch(l.Nft("--terse", "list", "ruleset"), -1) {
		flushes = append(flushes, "flush set inet "+lab.Table+" "+set[1])
	}
	l.Egress.LogAfter(func() { l.Nft(strings.Join(flushes, "; ")) }, "rules rebuilt")
	wantDrop(t, tcpTo(box, denied, 443), tcpTo(box, lab.Other, 443))
	wantOpen(t, l, flows)
	l.Eventually("the outline has gone", func() bool { return !strings.Contains(l.Nft("--terse", "list", "ruleset"), "until a damaged set") })
	box.Passes(between, 443)
	box.Dropped(denied, 443)
}

// seizeTable replaces the table with an empty one that belongs to another
// process, so that the kernel refuses the daemon everything until release.
func seizeTable(t *testing.T, l *lab.Lab) (release func()) {
	t.Helper()
	holder := exec.Command("nft", "--interactive")
	commands, err := holder.StdinPipe()
	noError(t, err)
	noError(t, l.Pod.Start(holder))
	release = sync.OnceFunc(func() {
		commands.Close()
		_ = holder.Wait() // only its end matters
	})
	t.Cleanup(release)
	_, err = fmt.Fprintf(commands, "delete table inet %s; add table inet %[1]s { flags owner; }\n", lab.Table)
	noError(t, err)
	l.Eventually("the status says so", func() bool { return !statusNow(l).Ready })
	return release
}

func TestHealthIsRedWhileTheKernelRefuses(t *testing.T) {
	t.Parallel()
	l := started(t)
	policy := lab.DefaultDeny(lab.Allow("a.test"))
	box, leaving := l.Sandbox("a").Activate(policy), l.Sandbox("leaving").Activate(lab.DefaultAllow())
	box.Resolves("a.test", lab.Web)
	kept, removed := openFlows(l, box, lab.Web), openFlows(l, leaving, lab.Web2)

	release := seizeTable(t, l)
	l.API.Get("/healthz").Want(http.StatusServiceUnavailable, "policy-unhealthy")
	l.Metrics.Get("/readyz").Want(http.StatusServiceUnavailable)
	if l.Metric("egress_enforcing") != 0 || statusNow(l).Message == "" {
		t.Error("the failure does not show in the metrics and the status")
	}
	box.PutPolicy(lab.DefaultAllow()).Want(http.StatusInternalServerError)
	leaving.RemoveBinding().Want(http.StatusInternalServerError) // and it is not sent again
	l.Egress.LogAfter(func() { l.ConfigMap.Publish(lab.Rules{lab.DenyAlways: "b.test", lab.AllowAlways: "198.18.0.1"}) }, lab.RulesRefused)
	sneaked := openFlows(l, box, lab.Other)

	l.Egress.LogAfter(release, lab.RulesLoaded) // the reload is tried again
	l.API.Get("/healthz").OK()
	wantPolicy(t, l, box, 1, "deny", "a.test")
	box.Passes("198.18.0.1", 443)
	wantOpen(t, l, kept)
	wantEnded(t, l, removed, sneaked)
	wantClosed(t, leaving)

	l.Egress.Restart()
	wantPolicy(t, l, box, 1, "deny", "a.test") // the refused one was not stored
}
