// Package golden compares the daemon's ruleset, as nft lists it, with the files
// in testdata, so that a review shows what a commit does to the tables.
//
// After a deliberate change, write the files again with
//
//	go test ./verify/golden -update
package golden

import (
	"flag"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"fastlet-egress/verify/lab"
)

var update = flag.Bool("update", false, "write the golden files instead of comparing with them")

func TestMain(m *testing.M) { lab.Main(m) }

// The operator's rules and the policies hold each kind of rule once.
var (
	operatorRules = lab.Rules{
		lab.DenyAlways:  "10.0.0.0/8\n169.254.0.0/16\nfd00::/8\nblocked.test\n",
		lab.AllowAlways: "198.51.100.7\n",
		lab.PortCap:     "22\n80\n443\n",
	}
	allowList = lab.DefaultDeny(
		lab.Allow("a.test"), lab.Allow("b.test", 22),
		lab.Deny("198.18.0.1"), lab.Deny("198.18.0.2", 80),
		lab.Allow("198.18.0.0/24"), lab.Allow("198.18.1.0/24", 443, 444), lab.Allow("198.18.2.1", 1, 3, 5, 7, 9))
	denyList     = lab.DefaultAllow(lab.Deny("198.18.0.0/24"))
	otherDialect = `{"allow_out":["a.test","198.18.0.0/24"],"deny_out":["0.0.0.0/0"]}`
)

func newLab(t *testing.T, options ...lab.Option) *lab.Lab {
	l := lab.New(t, options...)
	l.World.Zone.Add("a.test", lab.Web)
	l.World.Zone.Add("b.test", lab.Web2)
	l.ConfigMap.Publish(operatorRules)
	l.Egress.Settings["BLOCK_DOH_443"] = "true"
	l.Egress.Settings["DOH_BLOCKLIST"] = "198.51.100.53"
	l.Egress.Settings["MODE"] = "dns+nft+proxy"
	return l
}

// takeLeases looks up the names of allowList.
func takeLeases(host *lab.Host) {
	host.Resolves("a.test", lab.Web)
	host.Resolves("b.test", lab.Web2)
}

func fastSandboxPod(t *testing.T, settings lab.Settings) (*lab.Lab, *lab.Host) {
	l := newLab(t)
	l.Egress.Start(lab.Settings{"POD_PORTS": "8080"}, settings)
	box := l.Sandbox("a").Activate(allowList)
	l.Sandbox("b").Activate(denyList)
	l.Sandbox("c").Activate(otherDialect)
	l.Sandbox("not-ready").SetBinding(denyList).OK()
	return l, box.Host
}

func sidecarPod(t *testing.T, settings lab.Settings) (*lab.Lab, *lab.Host) {
	l := newLab(t, lab.IPv6())
	l.Sandbox("nested")
	l.Egress.Start(lab.Settings{"PROFILE": "sidecar", "RULES": allowList, "NAMESERVER_EXEMPT": lab.Resolver2}, settings)
	return l, l.Pod
}

// profiles start a daemon, and return the host whose policy is allowList.
var profiles = map[string]func(*testing.T, lab.Settings) (*lab.Lab, *lab.Host){"fast-sandbox": fastSandboxPod, "sidecar": sidecarPod}

// recordedWith is the nft that wrote the files. Other versions word some rules differently.
const recordedWith = "v1.0.6"

func TestTheRulesetIsAsRecorded(t *testing.T) {
	version, err := exec.Command("nft", "--version").Output()
	if !strings.Contains(string(version), recordedWith) && os.Getenv("CI") != "true" {
		t.Skipf("the golden files need nft %s, not %q (%v)", recordedWith, version, err)
	}
	for name, start := range profiles {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			l, workload := start(t, nil)
			takeLeases(workload)
			compare(t, filepath.Join("testdata", name+".nft"), normalise(ourTables(l)))
		})
	}
}

// ourTables leaves out the tables that the lab itself has made.
func ourTables(l *lab.Lab) string {
	var listing strings.Builder
	for _, line := range slices.Sorted(strings.Lines(l.Nft("list", "tables"))) {
		if strings.Contains(line, " opensandbox") {
			listing.WriteString(l.Nft(append([]string{"list"}, strings.Fields(line)...)...))
		}
	}
	return listing.String()
}

// volatile is what differs from one run to the next.
var volatile = []struct {
	pattern *regexp.Regexp
	with    string
}{
	{regexp.MustCompile(` timeout \w+ expires \w+`), " timeout TIME expires TIME"},
	{regexp.MustCompile(`.*"br_netfilter would not translate a reset"\n`), ""}, // only in a user namespace
	{regexp.MustCompile(`packets \d+ bytes \d+`), "packets N bytes N"},
	{regexp.MustCompile(`(\{ |\. |  )([0-9a-f]{2}:){5}[0-9a-f]{2}`), "${1}MAC"},
	{regexp.MustCompile(`\b(binding|policy|overlay|mac) [0-9a-f]{12,}`), "$1 HEX"},
}

var (
	// Packets fill a dynamic set.
	dynamicElements = regexp.MustCompile(`(flags dynamic[^}]*?)\t\telements = \{[^}]*\}\n`)
	elementList     = regexp.MustCompile(`(?s)elements = \{ (.*?) \}\n`)
	markOrMask      = regexp.MustCompile(`0x[0-9a-f]{4}(0000|ffff)\b`)
)

// normalise blanks what is volatile, and sorts set elements, which the kernel
// lists in the order of a randomly seeded hash.
func normalise(listing string) string {
	for _, v := range volatile {
		listing = v.pattern.ReplaceAllString(listing, v.with)
	}
	listing = dynamicElements.ReplaceAllString(listing, "$1")
	listing = markOrMask.ReplaceAllStringFunc(listing, func(mark string) string {
		if upper := mark[2:6]; upper == "0000" || upper == "ffff" {
			return mark
		}
		return "0xGGGG" + mark[6:] // generations start at a random number
	})
	return elementList.ReplaceAllStringFunc(listing, func(list string) string {
		elements := strings.Split(elementList.FindStringSubmatch(list)[1], ",")
		for i, element := range elements {
			elements[i] = strings.TrimSpace(element)
		}
		slices.Sort(elements)
		return "elements = { " + strings.Join(elements, ",\n\t\t\t     ") + " }\n"
	})
}

func compare(t *testing.T, file, listing string) {
	if *update {
		if err := os.WriteFile(file, []byte(listing), 0o644); err != nil {
			t.Fatal(err)
		}
		return
	}
	diff := exec.Command("diff", "-u", file, "-")
	diff.Stdin = strings.NewReader(listing)
	if changes, err := diff.CombinedOutput(); err != nil {
		t.Errorf("the ruleset differs from %s (%v). If that is meant, run: go test ./verify/golden -update\n%s", file, err, changes)
	}
}
