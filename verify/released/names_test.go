package released

import (
	"encoding/json"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"fastlet-egress/verify/lab"
)

// These fixtures list one name a line. A later binary may add names, and may take none away.
const (
	namesFile       = "names.txt"
	commandLineFile = "command-line.txt"
)

func TestRoutesFieldsMetricsAndNftNamesRemain(t *testing.T) {
	t.Parallel()
	eachFixture(t, func(t *testing.T, of profile, fixtures string) {
		wantAll(t, filepath.Join(fixtures, namesFile), offeredNames(t, of))
	})
}

func TestCommandsFlagsAndSettingsRemain(t *testing.T) {
	t.Parallel()
	offered := commandLineNames(t)
	for _, release := range releases(t) {
		wantAll(t, filepath.Join(release, commandLineFile), offered)
	}
}

func wantAll(t *testing.T, fixture string, offered []string) {
	t.Helper()
	for _, name := range readLines(t, fixture) {
		if !slices.Contains(offered, name) {
			t.Errorf("gone since %s: %s", fixture, name)
		}
	}
}

func offeredNames(t *testing.T, of profile) []string {
	p := of.newPod(t)
	of.populate(p)
	for _, path := range of.storedRoutes {
		p.get(path)
	}
	of.useEverything(p)
	return p.sortedNames()
}

// The overlay's sets alternate between two names.
var bank = regexp.MustCompile(`_[ab]$`)

// noteRuleset notes the tables, and the chains, sets, maps and counters in them.
func (p *pod) noteRuleset() {
	p.t.Helper()
	var ruleset struct {
		Objects []map[string]struct{ Family, Table, Name string } `json:"nftables"`
	}
	must(p.t, json.Unmarshal([]byte(p.Nft("--json", "--terse", "list", "ruleset")), &ruleset))
	for _, entry := range ruleset.Objects {
		for kind, object := range entry {
			if object.Name != "" && strings.HasPrefix(object.Table, "opensandbox") {
				p.note("nft %s %s %s %s", kind, object.Family, object.Table, bank.ReplaceAllString(object.Name, "_{a,b}"))
			}
		}
	}
}

var (
	metricType   = regexp.MustCompile(`(?m)^# TYPE (egress_\w+) (\w+)`)
	metricSeries = regexp.MustCompile(`(?m)^(egress_\w+)\{(.*)\} `)
	metricLabel  = regexp.MustCompile(`(\w+)="([^"]*)"`)

	// The values of these labels are data. Those of the others are names that queries select by.
	freeLabels = []string{"version", "digest", "le"}
)

func (p *pod) noteMetrics() {
	p.t.Helper()
	page := p.Metrics.Get("/metrics").OK().Body
	for _, metric := range metricType.FindAllStringSubmatch(page, -1) {
		p.note("metric %s %s", metric[1], metric[2])
	}
	for _, series := range metricSeries.FindAllStringSubmatch(page, -1) {
		for _, label := range metricLabel.FindAllStringSubmatch(series[2], -1) {
			if slices.Contains(freeLabels, label[1]) {
				p.note("metric %s{%s}", series[1], label[1])
			} else {
				p.note("metric %s{%s}", series[1], label[0])
			}
		}
	}
}

var (
	listedCommand = regexp.MustCompile(`(?m)^  ([a-z]+)  +[A-Z]`)
	listedFlag    = regexp.MustCompile(`(?m)^  (?:(-\w), |    )(--[\w-]+)`)
)

// commandLineNames lists the commands, their flags, the settings, and what the commands that need no daemon print.
func commandLineNames(t *testing.T) []string {
	p := newPod(t)
	help := p.Pod.MustRun("egress", "--help")
	p.noteFlags("egress", help)
	for _, command := range listedCommand.FindAllStringSubmatch(help, -1) {
		p.noteFlags("egress "+command[1], p.Pod.MustRun("egress", command[1], "--help"))
	}

	policyFile := filepath.Join(p.Dir, "policy.json")
	must(t, os.WriteFile(policyFile, []byte(lab.DefaultDeny(lab.Allow("*.test"), lab.Allow("a.test"))), 0o644))
	p.command("check --json", p.ConfigMap.Dir)
	p.command("check --as policy --strict --json", policyFile)
	p.command("check --flatten", p.ConfigMap.Dir)
	p.command("explain bad.test --json --rules", p.ConfigMap.Dir)
	p.command("explain a.test --address "+lab.Web+" --json --policy", policyFile)
	p.command("version")
	p.command("cleanup")
	for _, of := range profiles {
		p.noteSettings(of, help)
	}
	return p.sortedNames()
}

func (p *pod) noteFlags(command, help string) {
	for _, flag := range listedFlag.FindAllStringSubmatch(help, -1) {
		p.note("%s %s", command, flag[2])
		if flag[1] != "" {
			p.note("%s %s", command, flag[1])
		}
	}
}

var settingVariable = regexp.MustCompile(`OPENSANDBOX_EGRESS_\w+`)

// noteSettings gives the variable of each of the daemon's flags an invalid value,
// and notes the variables that the daemon then names as the reason to stop. The
// settings that take any text are shown by their effect in the profiles' steps.
func (p *pod) noteSettings(of profile, help string) {
	invalid := lab.Settings{}
	for _, flag := range listedFlag.FindAllStringSubmatch(help, -1) {
		name := strings.ToUpper(strings.ReplaceAll(strings.TrimPrefix(flag[2], "--"), "-", "_"))
		invalid[name] = "not valid"
	}
	p.Egress.Launch(invalid, lab.Settings{"PROFILE": of.name, "POLICY_DIR": p.Egress.StateDir})
	p.Egress.Wait()
	for _, line := range p.Egress.LogLines(`"level":"error"`) {
		for _, variable := range settingVariable.FindAllString(line, -1) {
			p.note("%s checks %s", of.name, variable)
		}
	}
}
