package cpu

import (
	"fmt"
	"io/fs"
	"path"
	"time"

	"fastlet-egress/internal/cgroup"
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
	group, err := cgroup.Find(root, "cpu")
	if err != nil {
		return Limit{}
	}
	// The files give the quota and then the period, in microseconds.
	files := []string{"cpu.cfs_quota_us", "cpu.cfs_period_us"}
	if group.V2 {
		files = []string{"cpu.max"}
	}
	var text []byte
	for _, file := range files {
		content, _ := fs.ReadFile(root, path.Join(group.Folder, file))
		text = append(text, content...)
	}
	var quota, period time.Duration
	if _, err := fmt.Sscan(string(text), &quota, &period); err != nil || quota <= 0 { // no limit reads "max" or -1
		return Limit{}
	}
	return Limit{quota * time.Microsecond, period * time.Microsecond}
}
