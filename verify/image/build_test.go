//go:build image

// Package image_test builds the Dockerfiles with buildah and runs what comes
// out. It needs root and no registry: make test-image runs it.
package image_test

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"strings"
	"testing"

	"fastlet-egress/verify/isolate"
	"fastlet-egress/verify/lab"
)

func TestMain(m *testing.M) { isolate.Main(m) }

const version = "v0.0.0-image"

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func run(t *testing.T, name string, args ...string) string {
	t.Helper()
	var stderr strings.Builder
	cmd := exec.Command(name, args...)
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("%v: %v\n%s%s", cmd, err, out, &stderr)
	}
	return strings.TrimSpace(string(out))
}

// useOwnStorage keeps buildah's images in the test's folder, away from the user's.
func useOwnStorage(t *testing.T) {
	dir := t.TempDir()
	config := filepath.Join(dir, "storage.conf")
	must(t, os.WriteFile(config, fmt.Appendf(nil, "[storage]\ndriver = 'vfs'\ngraphroot = '%s/images'\nrunroot = '%[1]s/run'\n", dir), 0o600))
	t.Setenv("CONTAINERS_STORAGE_CONF", config)
	t.Setenv("BUILDAH_ISOLATION", "chroot")
}

var libraryPath = regexp.MustCompile(`(?m)(/\S+) \(0x`)

// makeBase stands in for a published image with this machine's own programs.
func makeBase(t *testing.T, name string, programs []string, variables ...string) {
	container := run(t, "buildah", "from", "scratch")
	root := run(t, "buildah", "mount", container)
	must(t, os.Mkdir(root+"/tmp", 0o777))
	for _, program := range programs {
		path, err := exec.LookPath(program)
		must(t, err)
		run(t, "install", "-D", path, root+"/bin/"+program)
		for _, library := range libraryPath.FindAllStringSubmatch(run(t, "ldd", path), -1) {
			run(t, "install", "-D", library[1], root+library[1])
		}
	}
	config := []string{"config", "--env", "PATH=/bin:/goroot/bin"}
	for _, variable := range variables {
		config = append(config, "--env", variable)
	}
	run(t, "buildah", append(config, container)...)
	run(t, "buildah", "commit", "--quiet", "--rm", container, name)
}

// buildImage builds the Dockerfile as "egress". The build stage borrows this
// machine's Go and its caches, as there is no network.
func buildImage(t *testing.T, repository string) {
	makeBase(t, "build-base", []string{"sh"}, "GOROOT=/goroot", "GOMODCACHE=/gomodcache", "GOCACHE=/gocache", "GOPROXY=off", "GOTOOLCHAIN=local")
	makeBase(t, "runtime-base", []string{"sh", "bash", "cat", "chmod", "ln", "ls", "mkdir", "mv", "nft", "setpriv"})
	args := []string{
		"build", "--pull-never", "--tag", "egress", "--build-arg", "VERSION=" + version, "--build-arg", "TARGETARCH=" + runtime.GOARCH,
		"--build-arg", "BUILD_IMAGE=localhost/build-base", "--build-arg", "RUNTIME_IMAGE=localhost/runtime-base",
	}
	for _, variable := range []string{"GOROOT", "GOMODCACHE", "GOCACHE"} {
		args = append(args, "--volume", run(t, "go", "env", variable)+":/"+strings.ToLower(variable))
	}
	run(t, "buildah", append(args, repository)...)
}

// unpack returns the root of a new container, and the image's entrypoint.
func unpack(t *testing.T, image string) (root, entrypoint string) {
	root = run(t, "buildah", "mount", run(t, "buildah", "from", "--pull-never", image))
	return root, run(t, "buildah", "inspect", "--type", "image", "--format", "{{range .OCIv1.Config.Entrypoint}}{{.}} {{end}}", image)
}

func repository(t *testing.T) string {
	root, err := lab.Root()
	must(t, err)
	return root
}
