package proxied

import (
	"net"
	"slices"
	"testing"

	"github.com/vishvananda/netlink"

	"fastlet-egress/verify/lab"
)

func TestAVaultRedirectsOnlyNewFlowsOnTheWebPorts(t *testing.T) {
	t.Parallel()
	l := lab.New(t)
	l.World.Zone.Add("api.test", lab.Web)
	l.Intercept()
	l.Egress.Start(lab.Settings{"MITMPROXY_EXTRA_PORTS": "8443"})
	box := l.Sandbox("a").Activate(lab.DefaultDeny(lab.Allow("api.test")))
	box.Resolves("api.test", lab.Web)
	older := box.Open("tcp", lab.Web, 443)

	box.PutVault(lab.BearerVault("s3cret", "api.test")).Want(201)
	older.Continues()
	box.Dropped(lab.Other, 443) // by the kernel, as before
	for port, intercepted := range map[int]bool{80: true, 443: true, 8443: true, 25: false, 8080: false} {
		flow := box.Open("tcp", lab.Web, port)
		if got := isRedirected(t, l, flow); got != intercepted {
			t.Errorf("port %d: redirected is %t", port, got)
		}
	}
}

func isRedirected(t *testing.T, l *lab.Lab, flow *lab.Flow) (redirected bool) {
	t.Helper()
	from, to := flow.LocalAddr().(*net.TCPAddr), flow.RemoteAddr().(*net.TCPAddr)
	err := l.Pod.Do(func() error {
		entries, err := netlink.ConntrackTableList(netlink.ConntrackTable, netlink.FAMILY_V4)
		redirected = slices.ContainsFunc(entries, func(entry *netlink.ConntrackFlow) bool {
			sent := entry.Forward
			return sent.SrcIP.Equal(from.IP) && int(sent.SrcPort) == from.Port && int(sent.DstPort) == to.Port && entry.Reverse.SrcPort != sent.DstPort
		})
		return err
	})
	if err != nil {
		t.Fatal(err)
	}
	return redirected
}
