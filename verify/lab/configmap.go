package lab

import (
	"fmt"
	"os"
	"path/filepath"

	"sigs.k8s.io/yaml"
)

// Keys of the rules ConfigMap.
const (
	DenyAlways  = "deny.always"
	AllowAlways = "allow.always"
	PortCap     = "reachable.ports.cap"
)

// What the daemon logs about a revision.
const (
	RulesLoaded  = "operator rules loaded"
	RulesRefused = "operator rules not loaded"
)

// Rules is the data of a ConfigMap. Values may be binary.
type Rules map[string]string

// ConfigMap is the volume that the daemon reads its rules from.
type ConfigMap struct {
	Dir string

	lab      *Lab
	revision int
	shown    map[string]bool
}

func newConfigMap(l *Lab) *ConfigMap {
	l.t.Helper()
	c := &ConfigMap{Dir: filepath.Join(l.Dir, "rules"), lab: l, shown: map[string]bool{}}
	l.must(os.Mkdir(c.Dir, 0o755))
	return c
}

// Publish replaces all keys in the kubelet's steps: fill a new folder, swap the
// ..data link, mend the keys' links, delete the old folder. It does not wait.
func (c *ConfigMap) Publish(rules Rules) {
	c.lab.t.Helper()
	must := c.lab.must
	in := func(parts ...string) string { return filepath.Join(c.Dir, filepath.Join(parts...)) }
	folder := func(revision int) string { return fmt.Sprintf("..revision_%06d", revision) }

	c.revision++
	must(os.MkdirAll(in(folder(c.revision)), 0o755))
	for key, value := range rules {
		must(os.WriteFile(in(folder(c.revision), key), []byte(value), 0o644))
	}
	must(os.Symlink(folder(c.revision), in("..data_tmp")))
	must(os.Rename(in("..data_tmp"), in("..data")))
	for key := range rules {
		if _, err := os.Lstat(in(key)); err != nil {
			must(os.Symlink(filepath.Join("..data", key), in(key)))
		}
		c.shown[key] = true
	}
	for key := range c.shown {
		if _, kept := rules[key]; !kept {
			must(os.RemoveAll(in(key)))
			delete(c.shown, key)
		}
	}
	must(os.RemoveAll(in(folder(c.revision - 1))))
}

// Apply publishes rules that differ from those in force, and waits until the
// running daemon says that it enforces them.
func (c *ConfigMap) Apply(rules Rules) {
	c.lab.t.Helper()
	if len(rules) == 0 {
		rules = Rules{DenyAlways: ""} // a volume with no keys at all is a deleted ConfigMap, and changes nothing
	}
	c.lab.Egress.WaitLog(RulesLoaded) // the line of the start must not pass for ours
	c.lab.Egress.LogAfter(func() { c.Publish(rules) }, RulesLoaded)
}

// Refuse publishes bad rules, and returns the log line that turns them down.
func (c *ConfigMap) Refuse(rules Rules) string {
	c.lab.t.Helper()
	return c.lab.Egress.LogAfter(func() { c.Publish(rules) }, RulesRefused)
}

// Baseline returns the rules of the ConfigMap that ships in manifests.
func (l *Lab) Baseline() Rules {
	l.t.Helper()
	root, err := Root()
	l.must(err)
	text, err := os.ReadFile(filepath.Join(root, "manifests", "base", "configmap.yaml"))
	l.must(err)
	var manifest struct {
		Data Rules `json:"data"`
	}
	l.must(yaml.Unmarshal(text, &manifest))
	return manifest.Data
}
