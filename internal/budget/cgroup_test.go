package budget

import (
	"testing"
	"testing/fstest"
)

func TestCgroupUsage(t *testing.T) {
	for name, files := range map[string]map[string]string{
		"v2 in a container": {
			"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/memory.current": "5000\n", "sys/fs/cgroup/memory.stat": "anon 1\ninactive_file 1000\n",
		},
		"v2 on a host": {
			"proc/self/cgroup": "0::/pool\n", "sys/fs/cgroup/pool/memory.current": "4000\n", "sys/fs/cgroup/pool/memory.stat": "",
		},
		"v1 in a container": {
			"proc/self/cgroup":                           "5:cpu,cpuacct:/kubepods/a\n4:memory:/kubepods/a\n0::/\n",
			"sys/fs/cgroup/memory/memory.usage_in_bytes": "7000\n", "sys/fs/cgroup/memory/memory.stat": "inactive_file 1\ntotal_inactive_file 3000\n",
		},
	} {
		root := fstest.MapFS{}
		for file, text := range files {
			root[file] = &fstest.MapFile{Data: []byte(text)}
		}
		if usage, err := CgroupUsage(root); usage != 4000 || err != nil {
			t.Errorf("%s: got %d, %v", name, usage, err)
		}
	}
	if _, err := CgroupUsage(fstest.MapFS{}); err == nil {
		t.Error("no error without a cgroup")
	}
}
