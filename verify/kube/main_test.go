// Package kube_test runs the daemon as the manifests deploy it. The tests behind
// the build tag "kube" need kube-apiserver, etcd, kubectl and promtool; make
// test-kube runs them.
package kube_test

import (
	"os"
	"path/filepath"
	"testing"

	"fastlet-egress/verify/lab"
)

const (
	// Every lab has its own World, so its own API server at this address, which the baseline denies.
	apiHost = lab.Cluster
	apiPort = "6443"

	namespace = "opensandbox-dataplane"
	rulesName = "egress-network-security-rules"
)

// kubeletVariables are what the kubelet gives a container.
var kubeletVariables = []string{"KUBERNETES_SERVICE_HOST=" + apiHost, "KUBERNETES_SERVICE_PORT=" + apiPort}

func TestMain(m *testing.M) { lab.Main(m) }

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func inRepository(t *testing.T, path string) string {
	t.Helper()
	root, err := lab.Root()
	must(t, err)
	return filepath.Join(root, path)
}

func readFile(t *testing.T, path string) string {
	t.Helper()
	content, err := os.ReadFile(path)
	must(t, err)
	return string(content)
}

func writeFile(t *testing.T, dir, name, content string) string {
	t.Helper()
	path := filepath.Join(dir, name)
	must(t, lab.WriteExecutable(path, content))
	return path
}
