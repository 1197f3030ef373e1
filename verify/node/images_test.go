//go:build node

package node_test

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"runtime"

	"fastlet-egress/verify/lab"
)

var idle = []string{"/bin/bash", "-c", "trap exit TERM; sleep 3000 & wait"}

// systemRoots has the World's CA in every image, in place of the public ones.
const systemRoots = "/etc/ssl/certs/ca-certificates.crt"

// entrypoints names the images. All have one layer, made of this machine's programs and the daemon.
var entrypoints = map[string][]string{
	"fastlet-egress": {"/bin/egress"},
	"fastlet":        {"/bin/fastlet"},
	"workload":       idle,
	"pause":          idle,
}

func imageName(name string) string { return "registry.example/" + name + ":1" }

var libraryPath = regexp.MustCompile(`(/\S+) \(0x`)

func (c *cluster) makeLayer() (archive string) {
	root := c.path("layer")
	for _, program := range []string{"bash", "cat", "curl", "grep", "ip", "ls", "nft", "nsenter", "sh", "sleep"} {
		path, err := exec.LookPath(program)
		must(c.t, err)
		writeFile(c.t, root+"/bin/"+program, readFile(c.t, path))
		for _, library := range libraryPath.FindAllStringSubmatch(c.Pod.MustRun("ldd", path), -1) {
			writeFile(c.t, root+library[1], readFile(c.t, library[1]))
		}
	}
	writeFile(c.t, root+"/bin/egress", readFile(c.t, lab.Binary))
	writeFile(c.t, root+"/bin/fastlet", readFile(c.t, "testdata/fastlet.sh"))
	writeFile(c.t, root+systemRoots, readFile(c.t, c.World.CA.File))
	c.Pod.MustRun("mkdir", root+"/run", root+"/var", root+"/tmp")
	must(c.t, os.Symlink("/run", root+"/var/run"))
	archive = c.path("images/layer.tar")
	must(c.t, os.Mkdir(c.path("images"), 0o755))
	c.Pod.MustRun("tar", "-C", root, "-cf", archive, ".")
	return archive
}

// makeImages returns an archive in the format of "docker save".
func (c *cluster) makeImages() (archive string) {
	digest := fmt.Sprintf("sha256:%x", sha256.Sum256([]byte(readFile(c.t, c.makeLayer()))))
	var manifest []object
	for name, entrypoint := range entrypoints {
		writeFile(c.t, c.path("images/"+name+".json"), c.toJSON(object{
			"os": "linux", "architecture": runtime.GOARCH,
			"config": object{"Env": []string{"PATH=/bin"}, "Entrypoint": entrypoint},
			"rootfs": object{"type": "layers", "diff_ids": []string{digest}},
		}))
		manifest = append(manifest, object{"Config": name + ".json", "RepoTags": []string{imageName(name)}, "Layers": []string{"layer.tar"}})
	}
	writeFile(c.t, c.path("images/manifest.json"), c.toJSON(manifest))
	archive = c.path("images.tar")
	c.Pod.MustRun("sh", "-ec", `cd "$0"; tar -cf "$1" *`, c.path("images"), archive)
	return archive
}

// object is a JSON object.
type object = map[string]any

func (c *cluster) toJSON(value any) string {
	c.t.Helper()
	text, err := json.Marshal(value)
	must(c.t, err)
	return string(text)
}
