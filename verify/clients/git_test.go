//go:build clients

package clients

import (
	"crypto/ed25519"
	"io"
	"net"
	"net/http"
	"net/http/cgi"
	"os/exec"
	"path/filepath"

	"golang.org/x/crypto/ssh"

	"fastlet-egress/verify/lab"
)

// makeRepository makes a repository in the lab's folder, with a file of 2 MB that does not compress.
func (w *world) makeRepository(name string) (path string) {
	path = filepath.Join(w.Dir, name)
	w.World.MustRun("sh", "-ec", `git init --quiet "$0"; cd "$0"; head -c 2000000 /dev/urandom >data; git add data
		git -c user.name=lab -c user.email=lab@example.test commit --quiet --message data; git config http.receivepack true`, path)
	return path
}

// gitBackend serves every repository in the lab's folder.
func (w *world) gitBackend() http.Handler {
	git, err := exec.LookPath("git")
	w.must(err)
	backend := &cgi.Handler{Path: git, Args: []string{"http-backend"}, Env: []string{"GIT_PROJECT_ROOT=" + w.Dir, "GIT_HTTP_EXPORT_ALL=1"}}
	return http.HandlerFunc(func(out http.ResponseWriter, r *http.Request) {
		// git sends a large push in chunks. Package cgi refuses those, although http-backend needs no length.
		r.TransferEncoding = nil
		backend.ServeHTTP(out, r)
	})
}

func serveGitOverHTTPS(w *world) {
	w.addHost("git", lab.Web)
	w.makeRepository("app.git")
	w.World.Mux.Handle("/app.git/", w.gitBackend())
}

// serveGitOverSSH listens on 443 too, as the large forges do.
func serveGitOverSSH(w *world) {
	const port = 2222
	w.addHost("git", lab.Other)
	w.divert(lab.Other, port, 22, 443)
	repository := w.makeRepository("app.git")
	_, key, err := ed25519.GenerateKey(nil)
	w.must(err)
	signer, err := ssh.NewSignerFromKey(key)
	w.must(err)
	config := &ssh.ServerConfig{NoClientAuth: true}
	config.AddHostKey(signer)
	w.World.Serve(port, func(conn net.Conn) {
		_, channels, requests, err := ssh.NewServerConn(conn, config)
		if err != nil {
			return // the client reports it
		}
		go ssh.DiscardRequests(requests)
		for channel := range channels {
			_ = uploadPack(channel, repository) // the client reports a failure
		}
	})
}

// uploadPack serves the repository, whatever command the session asks for.
func uploadPack(channel ssh.NewChannel, repository string) error {
	session, requests, err := channel.Accept()
	if err != nil {
		return err
	}
	defer session.Close()
	for request := range requests {
		isCommand := request.Type == "exec"
		if err := request.Reply(isCommand, nil); err != nil {
			return err
		}
		if isCommand {
			break
		}
	}
	git := exec.Command("git", "upload-pack", repository)
	git.Stdout = session
	// As git.Stdin, the session would keep Run from returning until the client has closed it.
	input, err := git.StdinPipe()
	if err != nil {
		return err
	}
	go func() {
		_, _ = io.Copy(input, session) // ends with the session
		input.Close()
	}()
	if err := git.Run(); err != nil {
		return err
	}
	_, err = session.SendRequest("exit-status", false, ssh.Marshal(struct{ Status uint32 }{0}))
	return err
}
