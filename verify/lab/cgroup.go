package lab

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

const (
	cgroupRoot   = "/sys/fs/cgroup"
	cgroupPrefix = "egress-lab-"
	cpuPeriod    = 100_000 // microseconds
)

// Limits are the resource limits of the daemon's container.
type Limits struct {
	Memory int64 // bytes

	// MilliCPU, unless 0, is the limit and also the request: the daemon gets a weight
	// that secures this much, however hard the test's own load works.
	MilliCPU int
}

// Container is the cgroup, v1 or v2, in which every later run of the daemon starts.
type Container struct {
	lab    *Lab
	v2     bool
	memory string // the folder of the memory controller
}

// Contain gives the daemon a container's limits until the test ends. Call it
// before the first start. It also moves the state and the log to a disk, as files
// in the lab's tmpfs would count against the limit. It needs root, and skips the
// test where it cannot make a cgroup, unless CI is true.
func (l *Lab) Contain(limits Limits) *Container {
	l.t.Helper()
	_, err := os.Stat(filepath.Join(cgroupRoot, "cgroup.controllers"))
	c := &Container{lab: l, v2: err == nil}
	c.memory = c.newCgroup("memory")
	memory, quota := strconv.FormatInt(limits.Memory, 10), strconv.Itoa(limits.MilliCPU*cpuPeriod/1000)
	if c.v2 {
		c.set(c.memory, "memory.max", memory)
		c.setIfPresent("memory.swap.max", "0")
		if limits.MilliCPU > 0 {
			c.set(c.memory, "cpu.max", fmt.Sprint(quota, " ", cpuPeriod))
			c.set(c.memory, "cpu.weight", "2000")
		}
	} else {
		c.set(c.memory, "memory.limit_in_bytes", memory)
		c.set(c.memory, "memory.swappiness", "0")
		// v1 counts socket buffers apart, and only once they have a limit. This one is never reached.
		c.setIfPresent("memory.kmem.tcp.limit_in_bytes", "16G")
		if limits.MilliCPU > 0 {
			cpu := c.newCgroup("cpu")
			c.set(cpu, "cpu.cfs_quota_us", quota)
			c.set(cpu, "cpu.shares", "20480")
		}
	}
	l.Egress.moveToDisk()
	return c
}

// newCgroup makes a cgroup at the top of a controller's hierarchy, for the daemon to join.
func (c *Container) newCgroup(controller string) string {
	t := c.lab.t
	t.Helper()
	hierarchy := cgroupRoot
	if !c.v2 {
		hierarchy = filepath.Join(cgroupRoot, controller)
	}
	folder, err := makeCgroup(hierarchy, c.v2)
	if err != nil && os.Getenv("CI") == "true" {
		t.Fatalf("lab: this test needs root and the %s cgroup controller: %v", controller, err)
	} else if err != nil {
		t.Skipf("this test needs root and the %s cgroup controller: %v", controller, err)
	}
	c.lab.Egress.Cgroups = append(c.lab.Egress.Cgroups, folder)
	t.Cleanup(func() {
		c.lab.Egress.end()
		if !poll(func() bool { return unix.Rmdir(folder) == nil }) {
			t.Errorf("lab: the cgroup %s still has a process", folder)
		}
	})
	return folder
}

func makeCgroup(hierarchy string, v2 bool) (string, error) {
	if v2 {
		enabled, err := os.ReadFile(filepath.Join(hierarchy, "cgroup.subtree_control"))
		if err != nil || !strings.Contains(string(enabled), "memory") {
			return "", errors.Join(err, errors.New("it is not enabled in "+hierarchy))
		}
	}
	// A test that was killed has left its cgroups behind. Removing one that is in use fails.
	left, _ := filepath.Glob(filepath.Join(hierarchy, cgroupPrefix+"*")) // the pattern is valid
	for _, folder := range left {
		if info, err := os.Stat(folder); err == nil && time.Since(info.ModTime()) > 2*time.Hour {
			_ = unix.Rmdir(folder)
		}
	}
	return os.MkdirTemp(hierarchy, cgroupPrefix)
}

func (c *Container) set(folder, file, value string) {
	c.lab.t.Helper()
	c.lab.must(os.WriteFile(filepath.Join(folder, file), []byte(value), 0))
}

func (c *Container) setIfPresent(file, value string) {
	c.lab.t.Helper()
	if _, err := os.Stat(filepath.Join(c.memory, file)); err == nil {
		c.set(c.memory, file, value)
	}
}

// read returns the number after a key in a file of the memory controller, or the
// file's only number if the key is empty. What the kernel does not have is 0.
func (c *Container) read(file, key string) int64 {
	text, _ := os.ReadFile(filepath.Join(c.memory, file))
	for line := range strings.Lines(string(text)) {
		if rest, found := strings.CutPrefix(line, key); found {
			if number, err := strconv.ParseInt(strings.TrimSpace(rest), 10, 64); err == nil {
				return number
			}
		}
	}
	return 0
}

// OOMKills counts the processes that the kernel has killed in the container for want of memory.
func (c *Container) OOMKills() int64 {
	if c.v2 {
		return c.read("memory.events", "oom_kill ")
	}
	return c.read("memory.oom_control", "oom_kill ")
}

// Usage is the memory of a container that is not file cache, in bytes.
type Usage struct {
	Process int64 // heap and stacks
	Kernel  int64 // nftables objects, pipes and the like
	Sockets int64 // socket buffers; under cgroup v1 only those of TCP and UDP
}

// Total is what cgroup v2 holds against the limit, and cannot reclaim.
func (u Usage) Total() int64 { return u.Process + u.Kernel + u.Sockets }

func (u Usage) String() string {
	return fmt.Sprintf("%d MiB (process %d, kernel %d, sockets %d)", u.Total()>>20, u.Process>>20, u.Kernel>>20, u.Sockets>>20)
}

// Usage reads the cgroup's figures, from any goroutine.
func (c *Container) Usage() Usage {
	if c.v2 {
		return Usage{c.read("memory.stat", "anon "), c.read("memory.stat", "kernel "), c.read("memory.stat", "sock ")}
	}
	return Usage{c.read("memory.stat", "rss "), c.read("memory.kmem.usage_in_bytes", ""), c.read("memory.kmem.tcp.usage_in_bytes", "")}
}

// Prefix is Host.Prefix for the daemon's container: what runs behind it counts
// against the container's limits, as it does behind "kubectl exec".
func (c *Container) Prefix() string {
	c.lab.t.Helper()
	script := "#!/bin/sh\n"
	for _, cgroup := range c.lab.Egress.Cgroups {
		script += fmt.Sprintf("echo 0 >%s/cgroup.procs || exit\n", cgroup)
	}
	script += "exec " + c.lab.Pod.Prefix() + ` "$@"` + "\n"
	path := filepath.Join(c.lab.Dir, "in-container")
	c.lab.must(WriteExecutable(path, script))
	return path
}

// moveToDisk puts the state folder and the log under /var/tmp until the test ends.
func (d *Daemon) moveToDisk() {
	d.lab.t.Helper()
	folder, err := os.MkdirTemp("/var/tmp", cgroupPrefix)
	d.lab.must(err)
	d.disk = folder
	d.StateDir, d.LogFile = filepath.Join(folder, "state"), filepath.Join(folder, "egress.log")
	d.Settings["POLICY_DIR"] = d.StateDir
	d.lab.must(os.Mkdir(d.StateDir, 0o700))
	d.lab.must(os.WriteFile(d.LogFile, nil, 0o644))
}
