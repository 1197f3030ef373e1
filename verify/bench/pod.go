package main

import (
	"fmt"
	"maps"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"go4.org/netipx"
	"golang.org/x/sys/unix"

	"fastlet-egress/verify/lab"
)

const (
	slotRange     = "172.30.0.0/20"
	poolMebibytes = 256
)

// poolLimits are those of the daemon's container in the shipped pool.
var poolLimits = lab.Limits{Memory: poolMebibytes << 20, MilliCPU: 500}

// pod is a lab with a fast upstream, set up alike for every contender.
type pod struct {
	*lab.Lab
	t lab.T
	plan

	container *lab.Container // if the plan is limited
	moreRules lab.Rules

	made   int
	shared *lab.Sandbox // the slot behind which all subjects are, if the plan says so
}

func newPod(t lab.T, p plan) *pod {
	options := []lab.Option{lab.SlotRange(slotRange)}
	if p.oneSlot {
		options = append(options, lab.Routed())
	}
	l := &pod{Lab: lab.New(t, options...), t: t, plan: p}
	serveUpstream(t, l.World)
	if p.limited {
		l.container = l.Contain(poolLimits)
	}
	return l
}

func startPod(t lab.T, p plan) *pod {
	l := newPod(t, p)
	l.start()
	return l
}

// start runs the daemon as the pool does: with the shipped rules, and NET_ADMIN alone.
func (l *pod) start(settings ...lab.Settings) {
	l.ConfigMap.Publish(l.rules())
	l.Egress.Capabilities = lab.NetAdminOnly
	l.Egress.Start(append(settings, lab.Settings{"DNS_UPSTREAM": upstream})...)
}

func (l *pod) rules() lab.Rules {
	rules := l.Baseline()
	rules[lab.PortCap] += fmt.Sprintf("\n%d\n%d\n%d\n", shortPort, streamPort, securePort)
	maps.Copy(rules, l.moreRules)
	return rules
}

var typicalPolicy = lab.DefaultDeny(lab.Allow("pypi.test"), lab.Allow("*."+allowedZone), lab.Deny(lab.Web2), lab.Allow("203.0.113.0/24"))

// next returns a sandbox that the daemon has not heard of.
func (l *pod) next() *lab.Sandbox {
	l.made++
	uid := fmt.Sprintf("bench%d", l.made)
	if !l.oneSlot {
		return l.Sandbox(uid)
	}
	if l.shared == nil {
		l.shared = l.Sandbox("shared")
		last := netipx.PrefixLastIP(netip.MustParsePrefix(slotRange))
		for _, own := range netipx.IPRangeFrom(netip.MustParseAddr(l.shared.IP).Next(), last).Prefixes() {
			l.shared.MustRun("ip", "route", "add", "local", own.String(), "dev", "lo")
		}
		l.Pod.MustRun("ip", "route", "add", slotRange, "via", l.shared.IP)
	}
	box := l.shared.Reset(uid)
	octets := netip.MustParseAddr(box.IP).As4()
	host := int(octets[3]) + l.made
	box.IP = netip.AddrFrom4([4]byte{octets[0], octets[1], byte(host >> 8), byte(host)}).String()
	return box
}

// crowd activates subjects, or only builds their slots where no daemon runs.
func (l *pod) crowd(count int) (boxes []*lab.Sandbox) {
	for range count {
		box := l.next()
		if boxes = append(boxes, box); l.Egress.Running() {
			box.Activate(typicalPolicy)
		}
	}
	return boxes
}

func (l *pod) must(err error) {
	if err != nil {
		l.t.Fatalf("%v", err)
	}
}

func (l *pod) write(name, content string) (path string) {
	path = filepath.Join(l.Dir, name)
	l.must(os.WriteFile(path, []byte(content), 0o644))
	return path
}

// background runs a command on a host until the experiment ends, and returns its process ID.
func (l *pod) background(host *lab.Host, name string, args ...string) int {
	cmd := exec.Command(name, args...)
	var output strings.Builder
	cmd.Stdout, cmd.Stderr = &output, &output
	l.must(host.Start(cmd))
	l.t.Cleanup(func() {
		_ = cmd.Process.Signal(syscall.SIGKILL) // it may have failed
		_ = cmd.Wait()
		if l.t.Failed() {
			l.t.Logf("%s said: %s", name, output.String())
		}
	})
	return cmd.Process.Pid
}

// bareRedirect is all the ruleset that a reference's users would put before it.
const bareRedirect = `table ip redirection {
	chain prerouting { type nat hook prerouting priority dstnat; iifname "%s" %s redirect to :%s; }
}
`

func (l *pod) redirect(match, port string) {
	l.Nft("-f", l.write("redirect.nft", fmt.Sprintf(bareRedirect, lab.Bridge, match, port)))
}

// referenceProxy runs a command that gets all of the sandboxes' TCP at proxyPort.
func (l *pod) referenceProxy(name string, args ...string) (pid int) {
	l.redirect("meta l4proto tcp", proxyPort)
	pid = l.background(l.Pod, name, args...)
	l.Eventually(name+" listens", func() bool { return l.Pod.MustRun("ss", "-Hltn", "sport", proxyPort) != "" })
	return pid
}

// cpuTime is what all threads of a process have used, in the kernel too.
func (l *pod) cpuTime(pid int) time.Duration {
	const schedulerClock = 2 // CPUCLOCK_SCHED
	var used unix.Timespec
	l.must(unix.ClockGettime(int32(^pid<<3|schedulerClock), &used))
	return time.Duration(used.Nano())
}

// mebibytes reads a size, such as VmRSS, from the daemon's status.
func (l *pod) mebibytes(field string) float64 { return l.mebibytesOf(l.Egress.PID(), field) }

func (l *pod) mebibytesOf(pid int, field string) float64 {
	return l.numberAfter(l.read(fmt.Sprintf("/proc/%d/status", pid)), field+":") / 1024
}

func (l *pod) numberAfter(text, label string) (number float64) {
	_, rest, _ := strings.Cut(text, label)
	if _, err := fmt.Sscan(rest, &number); err != nil {
		l.t.Fatalf("no number after %q in:\n%s", label, text)
	}
	return number
}

func microseconds(d time.Duration) float64 { return d.Seconds() * 1e6 }

func milliseconds(work func()) float64 {
	began := time.Now()
	work()
	return time.Since(began).Seconds() * 1000
}
