//go:build image

package image_test

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"fastlet-egress/verify/lab"
)

func TestImages(t *testing.T) {
	useOwnStorage(t)
	buildImage(t, repository(t))
	t.Run("holds the baseline", testBaseline)
	t.Run("hardened", testHardened)
}

// runDaemonFromImage makes the lab's daemon run from an image as the manifests run it: on a
// read-only root, with NET_ADMIN alone, and with the default folders as volumes.
// It returns the prefix that runs a command in that container.
func runDaemonFromImage(t *testing.T, l *lab.Lab, image string, volumes map[string]string) string {
	root, entrypoint := unpack(t, image)
	volumes["/proc"], volumes["/dev"], volumes["/var/lib/opensandbox-egress"] = "/proc", "/dev", l.Egress.StateDir
	must(t, unix.Mount(root, root, "", unix.MS_BIND, ""))
	t.Cleanup(func() { must(t, unix.Unmount(root, unix.MNT_DETACH)) })
	for inside, outside := range volumes {
		must(t, os.MkdirAll(root+inside, 0o755))
		must(t, unix.Mount(outside, root+inside, "", unix.MS_BIND|unix.MS_REC, ""))
	}
	must(t, unix.Mount("", root, "", unix.MS_REMOUNT|unix.MS_BIND|unix.MS_RDONLY, ""))

	enter := fmt.Sprintf("chroot %s /bin/setpriv --no-new-privs --bounding-set -all,+net_admin", root)
	must(t, os.MkdirAll(filepath.Dir(lab.Binary), 0o755))
	must(t, os.WriteFile(lab.Binary, fmt.Appendf(nil, "#!/bin/sh\nexec %s %s \"$@\"\n", enter, entrypoint), 0o755))
	l.Egress.Settings["RULES_DIR"], l.Egress.Settings["POLICY_DIR"] = lab.Unset, lab.Unset
	return l.Pod.Prefix() + " " + enter
}

func testBaseline(t *testing.T) {
	l := lab.New(t)
	l.World.Zone.Add("example.com", lab.Web)
	l.World.Zone.Add("control.test", lab.Other)
	l.ConfigMap.Publish(l.Baseline())
	inContainer := runDaemonFromImage(t, l, "egress", map[string]string{"/var/egress/rules": l.ConfigMap.Dir})
	l.Egress.Start()

	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", l.Egress.PID()))
	if want := fmt.Sprintf("CapEff:\t%016x\n", 1<<unix.CAP_NET_ADMIN); err != nil || !strings.Contains(string(status), want) {
		t.Errorf("the daemon should have NET_ADMIN alone: %v\n%s", err, status)
	}
	l.Metrics.Get("/metrics").OK(`egress_build_info{version="` + version + `"}`)
	l.World.MustRun("sh", "-c", inContainer+" /opt/opensandbox-egress/egress --help")

	result := l.World.Run(filepath.Join(repository(t), "verify", "network-security-rules.sh"),
		"--egress-exec", inContainer+" /bin/sh -c 'PATH=/bin exec \"$@\"' sh", "--egress-log", "cat "+l.Egress.LogFile,
		"--deny-uid", "deny", "--deny-exec", l.Sandbox("deny").Activate(lab.DefaultDeny()).Prefix(),
		"--allow-uid", "allow", "--allow-exec", l.Sandbox("allow").Activate(lab.DefaultAllow()).Prefix(),
		"--allowed-host", "example.com", "--control-host", "control.test",
		"--internal", lab.Cluster, "--capped", lab.HostPort(lab.Other, 8443), "--silence", "1")
	if result.Status != 0 || !strings.Contains(result.Stdout, "17 of 17 checks hold") {
		t.Error(result)
	}
	if stored, err := os.ReadDir(l.Egress.StateDir); err != nil || len(stored) == 0 {
		t.Errorf("the state volume is empty (%v)", err)
	}

	listChain := func() lab.Result {
		return l.World.Run("sh", "-c", inContainer+" /bin/nft list chain inet "+lab.Table+" dispatch")
	}
	if result := listChain(); result.Status != 0 {
		t.Errorf("with the baseline, nft should list a chain: %v", result)
	}
	var feed strings.Builder
	for i := range 100_000 {
		fmt.Fprintf(&feed, "%d.%d.%d.7\n", 11+i>>16, i>>8&255, i&255)
	}
	l.ConfigMap.Apply(lab.Rules{"deny.always.feed": feed.String()})
	if result := listChain(); !strings.Contains(result.Stderr, "Memory allocation failure") {
		t.Errorf("beside a large feed, nft should stop at its memory limit: %v", result)
	}
	l.Egress.Stop()
}

func testHardened(t *testing.T) {
	recipe := filepath.Join(t.TempDir(), "recipe")
	must(t, os.CopyFS(recipe, os.DirFS(filepath.Join(repository(t), "manifests", "hardened-image"))))
	build := []string{"build", "--pull-never", "--tag", "hardened", "--build-arg", "EGRESS_IMAGE=localhost/egress", recipe}
	run(t, "buildah", build...)

	l := lab.New(t)
	runDaemonFromImage(t, l, "hardened", map[string]string{})
	l.Pod.Passes(lab.Cluster, 443)
	l.Pod.Passes(lab.Web, 8443)
	// OpenSandbox's server names no profile.
	l.Egress.Start(lab.Settings{"PROFILE": lab.Unset, "RULES": lab.DefaultAllow()})
	l.Pod.Passes(lab.Web, 443)
	l.Pod.Dropped(lab.Cluster, 443)
	l.Pod.Dropped(lab.Web, 8443)

	must(t, os.WriteFile(filepath.Join(recipe, "rules", lab.DenyAlways), []byte("10.0.0.0/33\n"), 0o644))
	if out, err := exec.Command("buildah", build...).CombinedOutput(); err == nil || !strings.Contains(string(out), "deny.always:1") {
		t.Errorf("a typo should fail the build: %v\n%s", err, out)
	}
}
