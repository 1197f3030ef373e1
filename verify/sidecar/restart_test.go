package sidecar

import (
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"fastlet-egress/verify/lab"
)

func TestRestartWithoutAPolicyFile(t *testing.T) {
	t.Parallel()
	s := start(t, onlyGood)
	for _, stop := range []func(){s.Egress.Stop, s.Egress.Kill} {
		s.call(http.MethodPatch, []lab.Rule{lab.Allow("other.test")}).OK()
		var flows []*lab.Flow
		for _, f := range families {
			s.resolves(f, "good.test", f.good)
			s.resolves(f, "other.test", f.other)
			flows = append(flows, s.Pod.Open("tcp", f.good, 443))
		}

		stop()
		s.Pod.Passes(lab.Other6, 443)
		s.Pod.Dropped(lab.Web2, 443)
		s.Pod.Refused(lab.Resolver1, 53)

		s.Egress.Start()
		s.hasPolicy(onlyGood)
		for i, f := range families {
			flows[i].Continues()
			s.Pod.Dropped(f.other, 443)
		}
	}
}

func TestPolicyFile(t *testing.T) {
	t.Parallel()
	s := newSidecar(t)
	file := filepath.Join(s.Dir, "new", "policy.json")
	s.Egress.Start(lab.Settings{"RULES": onlyGood, "POLICY_FILE": file})
	s.hasPolicy(onlyGood)
	s.call(http.MethodPatch, []lab.Rule{lab.Allow("other.test")}).OK()
	patched := lab.DefaultDeny(lab.Allow("other.test"), lab.Allow("good.test"))
	for _, f := range families {
		s.resolves(f, "other.test", f.other)
	}

	s.Egress.Kill()
	s.Egress.Start()
	s.hasPolicy(patched)
	for _, f := range families {
		s.Pod.Passes(f.other, 443)
	}

	// The file alone is enough, and is a policy as the API takes it.
	s.Egress.Restart(lab.Settings{"POLICY_DIR": t.TempDir()})
	s.hasPolicy(patched)
	written, err := os.ReadFile(file)
	must(t, err)
	s.call(http.MethodPut, written).OK()
	s.hasPolicy(patched)

	for text, want := range map[string]string{everyName: everyName, "": onlyGood, `{"defaultAction":"allow"`: onlyGood} {
		s.Egress.Stop()
		must(t, os.WriteFile(file, []byte(text), 0o600))
		s.Egress.Start()
		s.hasPolicy(want)
	}

	must(t, os.Remove(file))
	must(t, os.Mkdir(file, 0o700))
	before := s.call(http.MethodGet, nil).Body
	s.call(http.MethodPut, lab.DefaultAllow()).Want(http.StatusInternalServerError)
	s.call(http.MethodGet, nil).OK(before)
	s.Pod.Dropped(lab.Web2, 443)
	s.Egress.Restart()
	s.hasPolicy(onlyGood)
}

func TestAPolicyFileInAFolderThatIsNotOurs(t *testing.T) {
	t.Parallel()
	folder := t.TempDir()
	file := filepath.Join(folder, "policy.json")
	must(t, os.WriteFile(file, []byte(onlyGood), 0o600))
	must(t, os.Chmod(folder, 0o500))
	s := start(t, "{}", lab.Settings{"POLICY_FILE": file})
	s.call(http.MethodPut, everyName).OK()
	s.Egress.Restart()
	s.hasPolicy(everyName)
}

func TestDriftIsRepaired(t *testing.T) {
	t.Parallel()
	for _, mode := range []string{modeDNS, modeProxy} {
		t.Run(mode, func(t *testing.T) {
			t.Parallel()
			s := start(t, onlyGood, lab.Settings{"MODE": mode})
			s.Pod.Resolves("good.test", lab.Web)
			for _, tampering := range []string{"flush ruleset", "flush table inet " + table, "insert rule inet " + table + " capture accept"} {
				s.Egress.LogAfter(func() { s.Nft(tampering) }, "nftables rules rebuilt")
				s.Pod.NXDomain("other.test")
				s.Pod.PassesUDP(lab.Web, lab.UDPPort)
				s.Pod.Served("good.test", lab.Web6, 443)
				if mode == modeProxy {
					s.Pod.Rejected("evil.test", lab.Web, 443)
					s.Pod.DroppedUDP(lab.Other6, lab.UDPPort)
				}
			}
		})
	}
}

func TestCleanup(t *testing.T) {
	t.Parallel()
	for _, profile := range []string{"sidecar", "fast-sandbox"} {
		t.Run(profile, func(t *testing.T) {
			t.Parallel()
			l := lab.New(t)
			l.World.Zone.Add("other.test", lab.Other)
			workload, foreign := l.Pod, l.Nft("list", "tables")
			l.Egress.Start(lab.Settings{"PROFILE": profile})
			if profile != "sidecar" {
				workload = l.Sandbox("a").Activate(onlyGood).Host
			}
			l.Egress.Stop()
			workload.Dropped(lab.Other, 443)

			if got := l.Pod.MustRun("egress", "cleanup"); !strings.Contains(got, table) {
				t.Errorf("cleanup does not name the table: %s", got)
			}
			if got := l.Nft("list", "tables"); got != foreign {
				t.Errorf("the tables are now:\n%swant:\n%s", got, foreign)
			}
			workload.Passes(lab.Other, 443)
			l.Pod.Resolves("other.test", lab.Other)
			if got := l.Pod.MustRun("egress", "cleanup"); !strings.Contains(got, "no rules") {
				t.Errorf("a second cleanup: %s", got)
			}

			l.Egress.Start()
			workload.Dropped(lab.Other, 443)
		})
	}
}
