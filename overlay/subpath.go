package overlay

import (
	"os"
	"path/filepath"
	"strings"

	"go.uber.org/zap"
)

// warnOfSubPaths names the rule files that are mount points. Kubernetes mounts
// a subPath once and never updates it, so edits would silently not arrive.
func warnOfSubPaths(dir string, log *zap.Logger) {
	resolved, err := filepath.EvalSymlinks(dir)
	if err != nil {
		return
	}
	mountinfo, err := os.ReadFile("/proc/self/mountinfo")
	if err != nil {
		return
	}
	for _, key := range mountedKeys(string(mountinfo), resolved) {
		log.Warn("rule file looks like a subPath mount, which Kubernetes never updates; mount the whole ConfigMap as the folder",
			zap.String("file", filepath.Join(dir, key)))
	}
}

func mountedKeys(mountinfo, dir string) (keys []string) {
	const mountPointField = 4
	unescape := strings.NewReplacer(`\040`, " ", `\011`, "\t", `\012`, "\n", `\134`, `\`)
	for line := range strings.Lines(mountinfo) {
		fields := strings.Split(line, " ")
		if len(fields) <= mountPointField {
			continue
		}
		point := unescape.Replace(fields[mountPointField])
		if key := filepath.Base(point); filepath.Dir(point) == dir && IsKey(key) {
			keys = append(keys, key)
		}
	}
	return keys
}
