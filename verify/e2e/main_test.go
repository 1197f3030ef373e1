// Package e2e drives the real binary in the fast-sandbox profile, on the real
// kernel, and holds it to what the manual promises.
package e2e

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"fastlet-egress/verify/lab"
)

func TestMain(m *testing.M) { lab.Main(m) }

// started is a new lab whose daemon runs, and whose zone knows a.test and b.test.
func started(t *testing.T, settings ...lab.Settings) *lab.Lab {
	t.Helper()
	l := lab.New(t)
	addNames(l)
	l.Egress.Start(settings...)
	return l
}

func addNames(l *lab.Lab) {
	l.World.Zone.Add("a.test", lab.Web)
	l.World.Zone.Add("b.test", lab.Web2)
}

// probe is one new flow to an echoing port.
type probe struct {
	from    *lab.Host
	udp     bool
	address string
	port    int
}

func tcpTo(box *lab.Sandbox, address string, port int) probe {
	return probe{box.Host, false, address, port}
}

func udpTo(box *lab.Sandbox, address string, port int) probe {
	return probe{box.Host, true, address, port}
}

// bothTo is a TCP and a UDP probe of one address in the World.
func bothTo(box *lab.Sandbox, address string) []probe {
	return []probe{tcpTo(box, address, 443), udpTo(box, address, lab.UDPPort)}
}

func wantPass(t *testing.T, probes ...probe) {
	t.Helper()
	for _, p := range probes {
		if p.udp {
			p.from.PassesUDP(p.address, p.port)
		} else {
			p.from.Passes(p.address, p.port)
		}
	}
}

// wantDrop waits out the silences side by side.
func wantDrop(t *testing.T, probes ...probe) {
	t.Helper()
	outcomes := make([]lab.Outcome, len(probes))
	var wg sync.WaitGroup
	for i, p := range probes {
		send := p.from.TCP
		if p.udp {
			send = p.from.UDP
		}
		wg.Go(func() { outcomes[i] = send(p.address, p.port) })
	}
	wg.Wait()
	for i, p := range probes {
		if outcomes[i] != lab.Dropped {
			t.Errorf("%s to %s (udp=%t): %s, want dropped", p.from, lab.HostPort(p.address, p.port), p.udp, outcomes[i])
		}
	}
}

// wantClosed is for a sandbox that is absent, denying or quarantined.
func wantClosed(t *testing.T, box *lab.Sandbox) {
	t.Helper()
	if answer := box.Lookup("a.test"); answer.Code() != "NXDOMAIN" || len(answer.Ns) > 0 {
		t.Errorf("%s: want NXDOMAIN with no SOA, got\n%v", box, answer)
	}
	wantDrop(t, append(bothTo(box, lab.Web), bothTo(box, lab.Other)...)...)
}

// wantPolicy compares what a GET returns with a revision and the rules' targets, in order.
func wantPolicy(t *testing.T, l *lab.Lab, box *lab.Sandbox, revision int, defaultAction string, targets ...string) {
	t.Helper()
	var body struct {
		Revision int
		Policy   struct {
			DefaultAction string
			Egress        []lab.Rule
		}
	}
	l.API.Get(box.PolicyPath()).OK().Decode(&body)
	var listed []string
	for _, rule := range body.Policy.Egress {
		listed = append(listed, rule.Target)
	}
	got, want := fmt.Sprint(body.Revision, body.Policy.DefaultAction, listed), fmt.Sprint(revision, defaultAction, targets)
	if got != want {
		t.Errorf("policy of %s: got %s, want %s", box.UID, got, want)
	}
}

func policyBody(policy string) map[string]any {
	return map[string]any{"policy": json.RawMessage(policy)}
}

func wantText(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("no %q in:\n%.4000s", part, text)
		}
	}
}

func wantNoText(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		for line := range strings.Lines(text) {
			if strings.Contains(line, part) {
				t.Errorf("%q is in %q", part, line)
				break
			}
		}
	}
}

func noError(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func fileText(t *testing.T, path string) string {
	t.Helper()
	data, err := os.ReadFile(path)
	noError(t, err)
	return string(data)
}

func putFile(t *testing.T, path, text string) {
	t.Helper()
	noError(t, os.WriteFile(path, []byte(text), 0o600))
}

func fileExists(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}

func recordPath(l *lab.Lab, box *lab.Sandbox) string {
	return filepath.Join(l.Egress.StateDir, box.UID+".json")
}

// smallDisk puts the state on a tmpfs of its own, before the daemon starts.
// The function that it returns fills that disk, or makes room again.
func smallDisk(t *testing.T, l *lab.Lab) (setFull func(bool)) {
	t.Helper()
	dir := l.Egress.StateDir
	noError(t, unix.Mount("tmpfs", dir, "tmpfs", 0, "size=1m"))
	t.Cleanup(func() { _ = unix.Unmount(dir, unix.MNT_DETACH) }) // or it goes with the mount namespace
	return func(full bool) {
		t.Helper()
		ballast := filepath.Join(dir, "ballast")
		if !full {
			noError(t, os.Remove(ballast))
		} else if os.WriteFile(ballast, make([]byte, 2<<20), 0o600) == nil {
			t.Fatal("the disk does not fill up")
		}
	}
}
