package cpu

import (
	"fmt"
	"io/fs"
	"path"
	"slices"
	"strings"
	"time"
)

// Limit is a cgroup's CPU limit: once its processes have run for Quota, the kernel
// stops them all until the Period ends. The zero value is no limit.
type Limit struct{ Quota, Period time.Duration }

// Cores is the limit as Kubernetes states it: 0.5 for 500m, and 0 for none.
func (l Limit) Cores() float64 {
	if l.Quota <= 0 || l.Period <= 0 {
		return 0
	}
	return float64(l.Quota) / float64(l.Period)
}

// ReadLimit returns the limit of the process's own cgroup, v1 or v2. A limit that
// cannot be read counts as none. root is the file system's root.
func ReadLimit(root fs.FS) Limit {
	memberships, _ := fs.ReadFile(root, "proc/self/cgroup")
	// A line for cgroup v1's CPU controller comes before the one for cgroup v2.
	for line := range strings.Lines(string(memberships)) {
		_, rest, _ := strings.Cut(strings.TrimSpace(line), ":")
		controllers, group, _ := strings.Cut(rest, ":")
		switch {
		case slices.Contains(strings.Split(controllers, ","), "cpu"):
			return readLimit(root, "sys/fs/cgroup/cpu", group, "cpu.cfs_quota_us", "cpu.cfs_period_us")
		case controllers == "":
			return readLimit(root, "sys/fs/cgroup", group, "cpu.max")
		}
	}
	return Limit{}
}

// readLimit reads the quota and then the period from the files, which give them in microseconds.
func readLimit(root fs.FS, mount, group string, files ...string) Limit {
	folder := path.Join(mount, group)
	if _, err := fs.Stat(root, folder); err != nil {
		folder = mount // a container's own group is mounted at the top
	}
	var text []byte
	for _, file := range files {
		content, _ := fs.ReadFile(root, path.Join(folder, file))
		text = append(text, content...)
	}
	var quota, period time.Duration
	if _, err := fmt.Sscan(string(text), &quota, &period); err != nil || quota <= 0 { // no limit reads "max" or -1
		return Limit{}
	}
	return Limit{quota * time.Microsecond, period * time.Microsecond}
}
