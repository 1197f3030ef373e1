//go:build clients

package clients

import (
	"archive/tar"
	"archive/zip"
	"bytes"
	"compress/gzip"
	"crypto/sha256"
	"fmt"
	"net/http"
	"strings"

	"fastlet-egress/verify/lab"
)

// How many packages the package "app" depends on. testdata/clients.sh counts them.
const (
	npmPackages = 200
	pipPackages = 20
)

// files is the content of an archive, by path.
type files map[string]string

func (w *world) zipped(content files) []byte {
	var archive bytes.Buffer
	writer := zip.NewWriter(&archive)
	for path, text := range content {
		file, err := writer.Create(path)
		w.must(err)
		_, err = file.Write([]byte(text))
		w.must(err)
	}
	w.must(writer.Close())
	return archive.Bytes()
}

func (w *world) tarball(path, text string) []byte {
	var archive bytes.Buffer
	compressor := gzip.NewWriter(&archive)
	writer := tar.NewWriter(compressor)
	w.must(writer.WriteHeader(&tar.Header{Name: path, Mode: 0o644, Size: int64(len(text))}))
	_, err := writer.Write([]byte(text))
	w.must(err)
	w.must(writer.Close())
	w.must(compressor.Close())
	return archive.Bytes()
}

func (w *world) serveFile(path string, content []byte) {
	w.World.Mux.HandleFunc(path, func(out http.ResponseWriter, _ *http.Request) {
		_, _ = out.Write(content) // the client reports a short file
	})
}

// serveText puts the domain of each request in place of DOMAIN.
func (w *world) serveText(path, contentType, text string) {
	w.World.Mux.HandleFunc(path, func(out http.ResponseWriter, r *http.Request) {
		out.Header().Set("Content-Type", contentType)
		fmt.Fprint(out, strings.ReplaceAll(text, "DOMAIN", domainOf(r)))
	})
}

func serveNpm(w *world) {
	w.addHost("npm", lab.Web)
	publish := func(name string, dependencies []string) {
		fields := fmt.Sprintf(`"name": %q, "version": "1.0.0", "dependencies": {%s}`, name, strings.Join(dependencies, ","))
		w.serveFile("/npm/-/"+name+".tgz", w.tarball("package/package.json", "{"+fields+"}"))
		w.serveText("/npm/"+name, "application/json", fmt.Sprintf(`{"name": %q, "dist-tags": {"latest": "1.0.0"},
			"versions": {"1.0.0": {%s, "dist": {"tarball": "https://npm.DOMAIN/npm/-/%[1]s.tgz"}}}}`, name, fields))
	}
	var dependencies []string
	for i := range npmPackages {
		publish(fmt.Sprint("part", i), nil)
		dependencies = append(dependencies, fmt.Sprintf(`"part%d": "1.0.0"`, i))
	}
	publish("app", dependencies)
}

// servePyPI keeps the files on a second host, as PyPI does.
func servePyPI(w *world) {
	w.addHost("pypi", lab.Web)
	w.addHost("files", lab.Web2)
	publish := func(name, requirements string) {
		wheel, info := name+"-1.0-py3-none-any.whl", name+"-1.0.dist-info/"
		w.serveText("/simple/"+name+"/", "text/html", fmt.Sprintf(`<!DOCTYPE html><a href="https://files.DOMAIN/wheels/%s">%[1]s</a>`, wheel))
		w.serveFile("/wheels/"+wheel, w.zipped(files{
			name + ".py":      "",
			info + "METADATA": "Metadata-Version: 2.1\nName: " + name + "\nVersion: 1.0\n" + requirements,
			info + "WHEEL":    "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
			info + "RECORD":   "",
		}))
	}
	var requirements strings.Builder
	for i := range pipPackages {
		publish(fmt.Sprint("part", i), "")
		fmt.Fprintf(&requirements, "Requires-Dist: part%d\n", i)
	}
	publish("app", requirements.String())
}

// serveGoProxy redirects the download to a second host, which is an alias of a third.
func serveGoProxy(w *world) {
	w.addHost("goproxy", lab.Web)
	w.addHost("cdn", lab.Web2)
	for _, domain := range domains {
		w.World.Zone.Alias("storage."+domain, "cdn."+domain)
	}
	const version, goMod = "/go/example.test/app/@v/v1.0.0", "module example.test/app\n"
	w.serveFile(version+".info", []byte(`{"Version": "v1.0.0"}`))
	w.serveFile(version+".mod", []byte(goMod))
	w.World.Mux.HandleFunc(version+".zip", func(out http.ResponseWriter, r *http.Request) {
		http.Redirect(out, r, "https://storage."+domainOf(r)+"/app.zip", http.StatusFound)
	})
	w.serveFile("/app.zip", w.zipped(files{"example.test/app@v1.0.0/go.mod": goMod}))
}

// serveApt has an SRV record, as Debian's archive does. apt then looks up only the
// record's target, but still sends the archive's name as Host.
func serveApt(w *world) {
	w.addHost("deb", lab.Web)
	w.addHost("mirror", lab.Web)
	for _, domain := range domains {
		w.World.Zone.Set("_http._tcp.deb."+domain, fmt.Sprintf("_http._tcp.deb.%s. 60 SRV 10 1 80 mirror.%[1]s.", domain))
	}
	content := bytes.Repeat([]byte("not unpacked\n"), 100_000)
	index := fmt.Appendf(nil, "Package: app\nVersion: 1\nArchitecture: all\nFilename: app.deb\nSize: %d\nSHA256: %x\n", len(content), sha256.Sum256(content))
	w.World.Mux.Handle("/debian/", http.NotFoundHandler())
	w.serveFile("/debian/Packages", index)
	w.serveFile("/debian/app.deb", content)
}
