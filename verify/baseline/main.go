// Baseline runs network-security-rules.sh against a lab that has the shipped
// ConfigMap. The script calls it when it is given no pod to check.
package main

import (
	"fmt"
	"path/filepath"

	"fastlet-egress/verify/lab"
)

// The sandboxes' UIDs, spelt so that the script has to flatten them for nft.
const (
	denyUID  = "3B9D-deny"
	allowUID = "3B9D-allow"
)

func main() {
	lab.Program("verify/network-security-rules.sh", func(t lab.T) {
		l := lab.New(t)
		result := runScript(t, l, startPod(l, l.Baseline())...)
		fmt.Print(result.Stdout, result.Stderr)
		if result.Status != 0 {
			t.Fatalf("the baseline does not hold")
		}
	})
}

// startPod starts the daemon, with the pool's privileges, and two sandboxes. It
// returns the options that lead the script to them.
func startPod(l *lab.Lab, rules lab.Rules) []string {
	l.World.Zone.Add("example.com", lab.Web)
	l.World.Zone.Add("control.test", lab.Other)
	l.ConfigMap.Publish(rules)
	l.Egress.Capabilities = lab.NetAdminOnly
	l.Egress.Start()
	return []string{
		"--egress-exec", l.Pod.Prefix(), "--egress-log", "cat " + l.Egress.LogFile, "--rules-dir", l.ConfigMap.Dir,
		"--deny-uid", denyUID, "--deny-exec", l.Sandbox(denyUID).Activate(lab.DefaultDeny()).Prefix(),
		"--allow-uid", allowUID, "--allow-exec", l.Sandbox(allowUID).Activate(lab.DefaultAllow()).Prefix(),
		"--allowed-host", "example.com", "--control-host", "control.test",
		"--internal", lab.Cluster, "--capped", lab.HostPort(lab.Other, 8443), "--silence", "2",
	}
}

func runScript(t lab.T, l *lab.Lab, args ...string) lab.Result {
	t.Helper()
	root, err := lab.Root()
	if err != nil {
		t.Fatalf("%v", err)
	}
	return l.World.Run(filepath.Join(root, "verify", "network-security-rules.sh"), args...)
}
