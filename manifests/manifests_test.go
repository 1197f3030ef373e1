// Package manifests_test holds the shipped Kubernetes objects to what a pool
// demands and to least privilege.
package manifests_test

import (
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"sigs.k8s.io/yaml"
)

func load(t *testing.T, path string) (document any) {
	t.Helper()
	text, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	if err := yaml.UnmarshalStrict(text, &document); err != nil {
		t.Fatalf("%s: %v", path, err)
	}
	return document
}

// at follows a path such as "spec/containers/egress", picking list items by
// index or name. It returns nil where the path ends early.
func at(node any, path string) any {
	for step := range strings.SplitSeq(path, "/") {
		switch parent := node.(type) {
		case map[string]any:
			node = parent[step]
		case []any:
			node = nil
			for i, item := range parent {
				if step == strconv.Itoa(i) || at(item, "name") == step {
					node = item
				}
			}
		default:
			return nil
		}
	}
	return node
}

// check compares the value at each path with one written in YAML.
func check(t *testing.T, node any, facts map[string]string) {
	t.Helper()
	for path, text := range facts {
		var want any
		if err := yaml.Unmarshal([]byte(text), &want); err != nil {
			t.Fatal(err)
		}
		if diff := cmp.Diff(want, at(node, path)); diff != "" {
			t.Errorf("%s (-want +got):\n%s", path, diff)
		}
	}
}

func TestEveryFile(t *testing.T) {
	err := filepath.WalkDir(".", func(path string, _ fs.DirEntry, err error) error {
		if err != nil || filepath.Ext(path) != ".yaml" {
			return err
		}
		document := load(t, path)
		if text, err := yaml.Marshal(document); err != nil || strings.Contains(string(text), "subPath:") {
			t.Errorf("%s uses subPath, which never sees an edit (%v)", path, err)
		}
		if text, err := yaml.Marshal(document); err != nil || strings.Contains(string(text), "optional:") {
			t.Errorf("%s has an optional volume, which the kubelet empties when its ConfigMap is deleted (%v)", path, err)
		}
		resources, _ := at(document, "resources").([]any)
		for _, resource := range resources {
			if _, err := os.Stat(filepath.Join(filepath.Dir(path), resource.(string))); err != nil {
				t.Errorf("%s: %v", path, err)
			}
		}
		return nil
	})
	if err != nil {
		t.Fatal(err)
	}
}

func TestBaseline(t *testing.T) {
	configMap := load(t, "base/configmap.yaml")
	check(t, configMap, map[string]string{
		"kind":     "ConfigMap",
		"metadata": "{name: egress-network-security-rules, namespace: opensandbox-dataplane}",
	})
	for key, want := range map[string][]string{
		"deny.always":         {"10.0.0.0/8", "172.30.0.0/24", "169.254.169.254/32"},
		"allow.always":        {"example.com"},
		"reachable.ports.cap": {"53", "80", "443"},
	} {
		text, _ := at(configMap, "data/"+key).(string)
		// Whole-line comments only, so that OpenSandbox's egress reads the same rules.
		got := slices.DeleteFunc(strings.Split(text, "\n"), func(line string) bool { return line == "" || line[0] == '#' })
		if !slices.Equal(got, want) {
			t.Errorf("%s holds %q, want %q", key, got, want)
		}
	}
}

func TestPool(t *testing.T) {
	pool := load(t, "overlays/pool/pool.yaml")
	check(t, pool, map[string]string{
		"apiVersion":         "sandbox.fast.io/v1alpha2",
		"kind":               "SandboxPool",
		"metadata/namespace": "opensandbox-dataplane",
		"spec/actionHandlers": `[{name: egress, targetHTTPPort: 18080,
  hooks: [sandbox.runtime-ready, sandbox.data-plane-ready]}]`,
		"spec/infraComponents/egress/delivery":        "host-process",
		"spec/infraComponents/egress/process/command": "[/bin/egress]",
		"spec/infraComponents/egress/endpoint":        "{protocol: HTTP, port: 18080}",
	})
	pod := at(pool, "spec/fastletTemplate/spec")
	check(t, pod, map[string]string{
		"containers/egress/readinessProbe/httpGet": "{path: /readyz, port: 18081}",
		"serviceAccountName":                       "fast-sandbox-fastlet",
		"containers/0/name":                        "fastlet",
		"volumes/egress-rules/configMap":           "{name: egress-network-security-rules}",
		"volumes/egress-state/emptyDir":            "{}",
		"volumes/firecracker-state":                "null", // injected
		"volumes/tmp":                              "null", // refused
	})
}

func TestEgressHasLeastPrivilege(t *testing.T) {
	for path, container := range map[string]string{
		"overlays/pool/pool.yaml":           "spec/fastletTemplate/spec/containers/egress",
		"overlays/daemonset/daemonset.yaml": "spec/template/spec/containers/egress",
		"overlays/sidecar/pod.yaml":         "spec/initContainers/egress",
	} {
		t.Run(path, func(t *testing.T) {
			check(t, at(load(t, path), container), map[string]string{
				"terminationMessagePolicy":                 "FallbackToLogsOnError",
				"command":                                  "null",
				"securityContext/capabilities":             "{drop: [ALL], add: [NET_ADMIN]}",
				"securityContext/privileged":               "null",
				"securityContext/allowPrivilegeEscalation": "false",
				"securityContext/readOnlyRootFilesystem":   "true",
				"resources/limits":                         "{cpu: 500m, memory: 256Mi}",
				"livenessProbe/httpGet/path":               "/healthz",
				"volumeMounts/egress-rules":                "{name: egress-rules, mountPath: /var/egress/rules, readOnly: true}",
				"volumeMounts/egress-state/mountPath":      "/var/lib/opensandbox-egress",
			})
		})
	}
}

func TestSidecarWorkloadCannotEscape(t *testing.T) {
	check(t, at(load(t, "overlays/sidecar/pod.yaml"), "spec"), map[string]string{
		"containers/workload/securityContext/capabilities":                              "{drop: [NET_ADMIN, NET_RAW]}",
		"initContainers/egress/env/OPENSANDBOX_EGRESS_TOKEN/valueFrom/secretKeyRef/key": "token",
		"initContainers/egress/startupProbe/httpGet":                                    "{path: /healthz, port: 18080}",
	})
}
