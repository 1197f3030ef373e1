package budget

import (
	"errors"
	"io/fs"
	"path"
	"strconv"
	"strings"
)

// CgroupUsage returns what the process's memory cgroup counts against its limit,
// less the file cache that the kernel would drop first. The kubelet calls that the
// working set. root is the file system's root.
func CgroupUsage(root fs.FS) (Bytes, error) {
	memberships, err := fs.ReadFile(root, "proc/self/cgroup")
	if err != nil {
		return 0, err
	}
	// A line for cgroup v1's memory controller comes before the one for cgroup v2.
	for line := range strings.Lines(string(memberships)) {
		_, rest, _ := strings.Cut(strings.TrimSpace(line), ":")
		controllers, group, _ := strings.Cut(rest, ":")
		switch controllers {
		case "memory":
			return readUsage(root, "sys/fs/cgroup/memory", group, "memory.usage_in_bytes", "total_inactive_file")
		case "":
			return readUsage(root, "sys/fs/cgroup", group, "memory.current", "inactive_file")
		}
	}
	return 0, errors.New("the process is in no memory cgroup")
}

func readUsage(root fs.FS, mount, group, usageFile, cacheField string) (Bytes, error) {
	folder := path.Join(mount, group)
	if _, err := fs.Stat(root, folder); err != nil {
		folder = mount // a container's own group is mounted at the top
	}
	text, err := fs.ReadFile(root, path.Join(folder, usageFile))
	if err != nil {
		return 0, err
	}
	usage, err := strconv.ParseInt(strings.TrimSpace(string(text)), 10, 64)
	if err != nil {
		return 0, err
	}
	stat, err := fs.ReadFile(root, path.Join(folder, "memory.stat"))
	for line := range strings.Lines(string(stat)) {
		if value, found := strings.CutPrefix(strings.TrimSpace(line), cacheField+" "); found {
			cache, _ := strconv.ParseInt(value, 10, 64) // zero if it is no number
			usage = max(usage-cache, 0)
		}
	}
	return Bytes(usage), err
}
