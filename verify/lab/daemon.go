package lab

import (
	"maps"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"time"
)

// Settings are the daemon's environment variables, without their prefix
// OPENSANDBOX_EGRESS_. The value Unset removes one.
type Settings map[string]string

// Unset takes a setting away, where the empty string would set it to nothing.
const Unset = "\x00unset"

// Daemon is the egress binary in the pod, across restarts. A race report or a
// panic in any of its runs fails the test, and a failed test shows its log.
type Daemon struct {
	Settings     Settings     // of the next run
	Env          []string     // of the next run: further variables, as NAME=value
	Args         []string     // of the next run
	Capabilities Capabilities // of the next run
	Cgroups      []string     // folders of the cgroups that the next run joins
	StateDir     string
	LogFile      string

	lab      *Lab
	cmd      *exec.Cmd
	exited   chan struct{}
	logStart int    // where this run's part begins
	disk     string // the folder that moveToDisk has made, if any
}

func newDaemon(l *Lab) *Daemon {
	l.t.Helper()
	d := &Daemon{lab: l, StateDir: filepath.Join(l.Dir, "state"), LogFile: filepath.Join(l.Dir, "egress.log")}
	d.Settings = Settings{
		"PROFILE": "fast-sandbox", "MODE": "dns+nft", "DNS_UPSTREAM": Resolver1,
		"RULES_DIR": l.ConfigMap.Dir, "POLICY_DIR": d.StateDir,
	}
	if features := os.Getenv(disableVar); features != "" {
		d.Settings["DISABLE_KERNEL_FEATURES"] = features
	}
	l.must(os.Mkdir(d.StateDir, 0o700))
	l.must(os.WriteFile(d.LogFile, nil, 0o644))
	l.t.Cleanup(d.finish)
	return d
}

// Launch starts the process and does not wait. The settings stay for later runs.
func (d *Daemon) Launch(settings ...Settings) {
	t := d.lab.t
	t.Helper()
	if d.Running() {
		t.Fatalf("lab: egress is running already")
	}
	for _, more := range settings {
		maps.Copy(d.Settings, more)
	}
	if upstream := d.Settings["DNS_UPSTREAM"]; upstream == "" || upstream == Unset {
		t.Fatalf("lab: DNS_UPSTREAM must name a resolver in the lab")
	}
	log, err := os.OpenFile(d.LogFile, os.O_APPEND|os.O_WRONLY, 0)
	d.lab.must(err)
	defer log.Close()
	d.logStart = len(d.FullLog())

	cmd := exec.Command(Binary, d.Args...)
	for _, cgroup := range d.Cgroups { // before the binary runs, as it reads its limits at start
		cmd = exec.Command("sh", append([]string{"-c", `echo 0 >"$0/cgroup.procs" && exec "$@"`, cgroup}, cmd.Args...)...)
	}
	cmd.Stdout, cmd.Stderr, cmd.Env = log, log, d.lab.Pod.Environ()
	// Unlike a sandbox, the daemon must not trust the CA that it signs with.
	cmd.Env = append(cmd.Env, "SSL_CERT_FILE="+d.lab.World.CA.File)
	cmd.Env = append(cmd.Env, d.Env...)
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true} // out of reach of a terminal's Ctrl-C
	for name, value := range d.Settings {
		if value != Unset {
			cmd.Env = append(cmd.Env, "OPENSANDBOX_EGRESS_"+name+"="+value)
		}
	}
	d.lab.must(d.lab.Pod.start(cmd, d.Capabilities))
	exited := make(chan struct{})
	d.cmd, d.exited = cmd, exited
	go func() {
		defer close(exited)
		_ = cmd.Wait() // the status is read from ProcessState
	}()
}

// Start is Launch, and then waits until Lab.API answers /healthz with 200.
func (d *Daemon) Start(settings ...Settings) {
	d.lab.t.Helper()
	d.Launch(settings...)
	d.lab.Eventually("egress is healthy", func() bool {
		return !d.Running() || d.lab.API.Get("/healthz").Status == http.StatusOK
	})
	if !d.Running() {
		d.lab.t.Fatalf("egress did not start: %v", d.cmd.ProcessState)
	}
}

// Running reports whether the process is alive.
func (d *Daemon) Running() bool {
	select {
	case <-d.exited:
		return false
	default:
		return d.cmd != nil
	}
}

// PID is the ID of the latest process.
func (d *Daemon) PID() int { return d.cmd.Process.Pid }

// Signal sends a signal and does not wait.
func (d *Daemon) Signal(signal os.Signal) {
	d.lab.t.Helper()
	d.lab.must(d.cmd.Process.Signal(signal))
}

// Wait waits for the process to end. It returns the exit status, -1 for a signal.
func (d *Daemon) Wait() int {
	d.lab.t.Helper()
	select {
	case <-d.exited:
	case <-time.After(Patience):
		d.lab.t.Fatalf("egress did not exit within %v", Patience)
	}
	d.lab.API.http.CloseIdleConnections()
	d.lab.Metrics.http.CloseIdleConnections()
	return d.cmd.ProcessState.ExitCode()
}

// Stop sends SIGTERM, and expects a clean exit.
func (d *Daemon) Stop() {
	d.lab.t.Helper()
	d.Signal(syscall.SIGTERM)
	if d.Wait() != 0 {
		d.lab.t.Fatalf("egress after SIGTERM: %v", d.cmd.ProcessState)
	}
}

// Kill sends SIGKILL and waits.
func (d *Daemon) Kill() {
	d.lab.t.Helper()
	d.Signal(syscall.SIGKILL)
	d.Wait()
}

// Restart is Stop and Start.
func (d *Daemon) Restart(settings ...Settings) {
	d.lab.t.Helper()
	d.Stop()
	d.Start(settings...)
}

// FullLog is what all runs have written.
func (d *Daemon) FullLog() string {
	d.lab.t.Helper()
	log, err := os.ReadFile(d.LogFile)
	d.lab.must(err)
	return string(log)
}

// Log is what the latest run has written.
func (d *Daemon) Log() string { return d.FullLog()[d.logStart:] }

// LogLines returns the lines of the latest run that hold all the texts. It leaves out a line that is still being written.
func (d *Daemon) LogLines(texts ...string) []string {
	return slices.DeleteFunc(slices.Collect(strings.Lines(d.Log())), func(line string) bool {
		return !strings.HasSuffix(line, "\n") || !containsAll(line, texts)
	})
}

// WaitLog waits for a line of the latest run that holds all the texts.
func (d *Daemon) WaitLog(texts ...string) string {
	d.lab.t.Helper()
	return d.waitLog(0, texts)
}

// LogAfter calls act, and waits for a new line that holds all the texts.
func (d *Daemon) LogAfter(act func(), texts ...string) string {
	d.lab.t.Helper()
	seen := len(d.LogLines(texts...))
	act()
	return d.waitLog(seen, texts)
}

func (d *Daemon) waitLog(skip int, texts []string) string {
	d.lab.t.Helper()
	d.lab.Eventually("egress logs "+strings.Join(texts, " and "), func() bool { return len(d.LogLines(texts...)) > skip })
	return d.LogLines(texts...)[skip]
}

var crashReport = regexp.MustCompile(`(?m)^(WARNING: DATA RACE|panic: |fatal error: )|http: panic serving`)

// end kills the process, if there is one.
func (d *Daemon) end() {
	if d.cmd != nil {
		_ = d.cmd.Process.Kill() // it may be gone
		<-d.exited
	}
}

func (d *Daemon) finish() {
	if d.disk != "" {
		defer os.RemoveAll(d.disk)
	}
	if d.cmd == nil {
		return
	}
	d.end()
	const shown = 12 << 10
	log := d.FullLog()
	if at := crashReport.FindStringIndex(log); at != nil {
		d.lab.t.Errorf("egress crashed or raced:\n%s", log[at[0]:min(len(log), at[0]+shown)])
	} else if d.lab.t.Failed() {
		d.lab.t.Logf("the end of the egress log:\n%s", log[max(0, len(log)-shown):])
	}
}
