// Shell opens a shell in a sandbox of the lab, with the rules and the sandbox's
// policy and vault laid out as files to edit.
package main

import (
	_ "embed"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"time"

	"fastlet-egress/verify/lab"
)

//go:embed rc.sh
var rc string

const (
	policyFile = "policy.json"
	vaultFile  = "vault.json"

	// The origin of gitHost wants this token. The example vault has it.
	gitHost = "git.test"
	token   = "lab-token-4f8a"
)

func main() {
	lab.Program("make shell", func(t lab.T) {
		// Ctrl-C is for the shell.
		signal.Notify(make(chan os.Signal, 1), os.Interrupt)
		shell := exec.Command("bash")
		shell.Stdin, shell.Stdout, shell.Stderr = os.Stdin, os.Stdout, os.Stderr
		run(t, shell)
	})
}

// run starts a pod, and applies the user's edits until the shell exits.
func run(t lab.T, shell *exec.Cmd) {
	l := lab.New(t)
	l.World.Zone.Add("pypi.test", lab.Web)
	l.World.Zone.Add("example.com", lab.Web2)
	l.World.Zone.Add("*.test", lab.Other)
	w := &workspace{t: t, lab: l, dir: filepath.Join(l.Dir, "workspace"), rules: l.Baseline()}
	w.policy.sent = lab.DefaultDeny(lab.Allow("pypi.test"), lab.Allow(gitHost)) + "\n"
	l.ConfigMap.Publish(w.rules)
	l.World.RequireBearer(gitHost, token)
	l.Intercept()
	l.Egress.Start()
	w.box = l.Sandbox("you").Activate(w.policy.sent)
	w.writeFiles()

	rcFile := filepath.Join(l.Dir, "rc.sh")
	w.must(os.WriteFile(rcFile, []byte(rc), 0o644))
	shell.Args = append(shell.Args, "--rcfile", rcFile, "-i")
	shell.Dir = w.dir
	shell.Env = append(w.box.Environ(), "LAB_POD="+l.Pod.Prefix(), "LAB_LOG="+l.Egress.LogFile)
	for _, name := range []string{"TERM", "LANG", "EDITOR"} {
		shell.Env = append(shell.Env, name+"="+os.Getenv(name))
	}
	w.must(w.box.Start(shell))
	exited := make(chan struct{})
	go func() {
		defer close(exited)
		_ = shell.Wait() // has the status of the user's last command
	}()
	for {
		select {
		case <-exited:
			return
		case <-time.After(100 * time.Millisecond):
			w.applyEdits(shell.Stderr)
		}
	}
}
