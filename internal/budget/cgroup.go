package budget

import (
	"io/fs"
	"path"
	"strconv"
	"strings"

	"fastlet-egress/internal/cgroup"
)

// CgroupUsage returns what the process's memory cgroup counts against its limit,
// less the file cache that the kernel would drop first. The kubelet calls that the
// working set. root is the file system's root.
func CgroupUsage(root fs.FS) (Bytes, error) {
	group, err := cgroup.Find(root, "memory")
	if err != nil {
		return 0, err
	}
	usageFile, cacheField := "memory.usage_in_bytes", "total_inactive_file"
	if group.V2 {
		usageFile, cacheField = "memory.current", "inactive_file"
	}
	text, err := fs.ReadFile(root, path.Join(group.Folder, usageFile))
	if err != nil {
		return 0, err
	}
	usage, err := strconv.ParseInt(strings.TrimSpace(string(text)), 10, 64)
	if err != nil {
		return 0, err
	}
	stat, err := fs.ReadFile(root, path.Join(group.Folder, "memory.stat"))
	for line := range strings.Lines(string(stat)) {
		if value, found := strings.CutPrefix(strings.TrimSpace(line), cacheField+" "); found {
			cache, _ := strconv.ParseInt(value, 10, 64) // zero if it is no number
			usage = max(usage-cache, 0)
		}
	}
	return Bytes(usage), err
}
