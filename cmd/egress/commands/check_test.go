package commands

import (
	"bytes"
	"compress/gzip"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"net/netip"
	"regexp"
	"slices"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"

	"fastlet-egress/cmd/egress/commands/lint"
	"fastlet-egress/internal/budget"
	"fastlet-egress/internal/policy"
	"fastlet-egress/overlay"
)

const metadataRule = "169.254.0.0/16\n"

func TestCheckListsEveryError(t *testing.T) {
	dir := folder(t, "deny.always", "a.test\nhttps://b.test/\n10.0.0.0/33\n", "reachable.ports.cap", "80\n70000\n", "deny.alway", "",
		"config.web.json", `{"config":{"network_policy":{"egress_ip":["a.test"]}}}`)
	egress(t, "check", dir).want(1, "deny.always:2:", "deny.always:3:", "reachable.ports.cap:2:", "config.web.json: config.network_policy: egress_ip[0]",
		"warning: deny.alway: ignored", "failed: 4 errors, 1 warning")
	egress(t, "check", "--json", dir).want(1, `"ok": false`, `"file": "deny.always", "line": 3`)
	if r := egress(t, "check", "--flatten", dir).want(1, "deny.always:2"); r.stdout != "" {
		t.Errorf("flattened bad rules: %s", r.stdout)
	}
	egress(t, "check", dir+"/missing").want(2, "no such file")
	egress(t, "check", file(t, "deny.always", strings.Repeat("x y\n", overlay.MaxProblems+5))).want(1, "1005 errors", "5 not shown")
}

func TestCheckWarnsOfWhatIsNotMeant(t *testing.T) {
	dir := folder(t,
		"deny.always", "10.0.0.0/8\n*.evil.test\n||ads.test^\n192.0.2.0/25\n192.0.2.128/25\n*.ru\n", "deny.always.feed", ".feed.test\n",
		"allow.always", "10.128.0.0/10\nx.evil.test\n192.0.2.0/24\n8.0.0.0/6\n*.pypi.test\n*.both.test\nboth.test\n", "reachable.ports.cap", "443\n853\n",
		"leasable.cidrs", "10.0.0.0/9\n")
	egress(t, "check", dir).want(0, "deny.always 3 3 0 0", "reachable.ports.cap 0 0 2 0",
		"allow.always:2: x.evil.test has no effect, because deny.always:2",
		"allow.always:3: 192.0.2.0/24 has no effect", "remove deny.always:4, and remove deny.always:5", "!allow.always:4",
		"leasable.cidrs:1: 10.0.0.0/9 has no effect", "replace deny.always:1 with 10.128.0.0/9",
		"deny.always:2: *.evil.test does not match evil.test", "allow.always:5: *.pypi.test does not match", "!ads.test", "!feed.test", "!both.test", "!*.ru",
		"port 853", "no rule for the metadata address")
	egress(t, "check", "--strict", dir).want(1)
	egress(t, "check", "--strict", folder(t, "deny.always", metadataRule)).want(0, "ok: 0 warnings; digest")
	egress(t, "check", folder(t, "allow.always", metadataRule)).want(0, "allow.always:1: opens the metadata address")
}

func TestCheckWarnsOfFeeds(t *testing.T) {
	dir := folder(t, "deny.always", metadataRule+"b.test\n", "deny.always.empty", "# 404\n", "deny.always.ads.Disabled", "a.test\n",
		"deny.always.wild", "*.b.test\n*.c.test\n*.d.test\n", "deny.always.wide", "0.0.0.0/0\n.zip\n", "deny.always.kickoff", "e.test\n")
	egress(t, "check", "--strict", dir).want(1, "deny.always.empty: the feed holds no rule", "deny.always.ads.Disabled: is in force",
		"deny.always.wild:2: *.c.test does not match c.test itself, and the feed has 2 such", "(1) block a whole address family",
		"(2) block a whole top-level domain", "ok: 5 warnings")
}

func TestCheckEstimatesMemory(t *testing.T) {
	var feed strings.Builder
	for i := range 50_000 {
		fmt.Fprintf(&feed, "11.%d.%d.0/25\n", i/256, i%256)
	}
	dir := folder(t, "deny.always", metadataRule, "deny.always.feed", feed.String())
	var report struct{ Memory lint.Memory }
	if err := json.Unmarshal([]byte(egress(t, "check", "--strict", "--json", "--memory-limit", "256Mi", dir).want(0).stdout), &report); err != nil {
		t.Fatal(err)
	}
	tight := 32 * budget.MiB
	for overlay.Room(tight) < report.Memory.Load {
		tight += budget.MiB
	}
	limit := func(b budget.Bytes) string { return fmt.Sprintf("--memory-limit=%d", int64(b)) }
	egress(t, "check", limit(tight), dir).want(0, "memory: ", "warning: the rules fit, but updating all keys")
	egress(t, "check", limit(tight-budget.MiB), dir).want(1, "error: the rules need "+report.Memory.Load.String())
	egress(t, "check", "--memory-limit", "256", dir).want(2, "give a unit")
	egress(t, "check", "--memory-limit", "lots", dir).want(2, "--memory-limit")
	egress(t, "check", "--memory-limit", "1Gi", file(t, "p.json", "{}")).want(2, "for the operator's rules")
}

func TestCheckRefusesARegularExpressionOutsideAFeed(t *testing.T) {
	const lines = metadataRule + `^paste\.test$`
	egress(t, "check", folder(t, "deny.always", lines)).want(1, "error: deny.always:2: this is a regular expression")
	egress(t, "explain", "--rules", folder(t, "deny.always", lines), "paste.test").want(0)
	egress(t, "check", folder(t, "deny.always.feed", lines)).want(0, "1 line(s) (2) of regular expressions")
}

func TestFlattenCarriesFeedsOverAndNamesTheStars(t *testing.T) {
	dir := folder(t, "deny.always", ".a.test\nads*.b.test\n", "deny.always.feed", "local=/c.test/\nd.test CNAME .\nadd set 192.0.2.1\n")
	r := egress(t, "check", "--flatten", "--key", "deny.always", dir).want(0, "not carried over: 1 rule(s)", "stay open", "ads*.b.test at deny.always:2")
	if want := "192.0.2.1/32\n*.a.test\n*.c.test\na.test\nc.test\nd.test\n"; r.stdout != want {
		t.Errorf("got %q, want %q", r.stdout, want)
	}
}

func TestFollowingTheCarvingAdviceFreesOnlyTheAllow(t *testing.T) {
	said := egress(t, "check", folder(t, "deny.always", "10.0.0.0/8\n", "allow.always", "10.96.0.10\n")).want(0).stdout
	_, advice, _ := strings.Cut(said, "replace deny.always:1 with ")
	advice, _, _ = strings.Cut(advice, "\n")
	dir := folder(t, "deny.always", strings.ReplaceAll(advice, " ", "\n"), "allow.always", "10.96.0.10\n")
	for addr, status := range map[string]int{"10.96.0.10": 0, "10.96.0.9": 1, "10.96.0.11": 1, "10.0.0.0": 1, "10.255.255.255": 1} {
		egress(t, "explain", "--rules", dir, addr).want(status)
	}
}

func TestCheckOneFile(t *testing.T) {
	const list = "0.0.0.0 a.test b.test\n192.0.2.0/24 ; SBL1\nnot a rule\n"
	egress(t, "check", file(t, "hosts.txt", list)).want(0, "hosts.txt 1 2 0 1", "hosts.txt:3:", "checked as a feed", "!metadata")
	egress(t, "check", file(t, "hosts.txt", list), "--as", "allow.always").want(1, "error: hosts.txt:3:")
	egress(t, "check", file(t, "deny.always", "a.test")).want(0, "metadata")
	egress(t, "check", file(t, "page.html", "<html>\n<p>Not found</p>\n")).want(1, "is it a block list?")
	egress(t, "check", file(t, "a", ""), "--as", "list").want(2, "--as")
	run(t.Context(), t, list, "check", "-").want(1, "stdin:3:")
}

func TestCheckAPolicy(t *testing.T) {
	egress(t, "check", file(t, "p.json", `{"defaultAction": "maybe", "egress": [
		{"action": "allow", "target": "a.test"},
		{"action": "allow", "target": "a.test:443"},
		{"action": "allow", "target": "b.test", "port": 443}
	]}`)).want(1, "p.json:1: defaultAction:", "p.json:3: egress[1].target:", "p.json:4: egress[2].port: unknown field", "3 errors")
	egress(t, "check", file(t, "p.json", `{"egress":[],"allow_out":[]}`)).want(1, "cannot be mixed")
	egress(t, "check", file(t, "p.json", `{"alow_out":["a.test","b.test"]}`)).want(1, "alow_out: unknown field", "1 error")
	egress(t, "check", file(t, "p.json", "")).want(0, "empty, which denies everything")
	egress(t, "check", file(t, "p.json", `{"defaultAction":"allow"}`)).want(0, "p.json egress allow 0", "metadata address")
	egress(t, "check", file(t, "web.json", `{"id":"web","config":{"network_policy":{"egress_ip":["192.0.2.1"]}}}`)).want(0, "web.json egress_ip deny 1")
	for text, hint := range map[string]string{
		`{"egress":[],}`: "no comma", "// mine\n{}": "no comments", `{“egress”:[]}`: "curly quotes", `{'egress':[]}`: "double quotes", "```\n{}\n```": "``` lines",
	} {
		egress(t, "check", file(t, "p.json", text)).want(1, "line 1", hint)
	}

	rules := folder(t, "deny.always", metadataRule+"evil.test\n", "reachable.ports.cap", "443\n")
	egress(t, "check", "--rules", rules, file(t, "policy", `{"egress": [
		{"action": "allow", "target": "evil.test"},
		{"action": "allow", "target": "*.a.test"},
		{"action": "allow", "target": "192.0.2.1", "ports": [22]},
		{"action": "allow", "target": "192.0.2.2", "ports": [22, 443]}
	]}`)).want(0, "policy:2: egress[0]: evil.test has no effect", "policy:3: egress[1]: *.a.test does not match",
		"policy:4: egress[2]: can never match", "policy:5: egress[3]: reachable.ports.cap keeps these of its ports closed: 22", "4 warnings")
	egress(t, "check", "--rules", rules, file(t, "p.json", `{"dns":["10.0.0.2"]}`)).want(1, "dns[0]: 10.0.0.2 is internal")
}

func TestCheckWarnsOfWaysRoundHTTPRules(t *testing.T) {
	const rule = `{"action":"allow","target":"*.git.test","http":[{"methods":["GET"]}]},{"action":"allow","target":"git.test"}`
	check := func(policy, allowAlways string) result {
		return egress(t, "check", "--strict", "--rules", folder(t, "deny.always", metadataRule, "allow.always", allowAlways), file(t, "p.json", policy))
	}
	check(`{"egress":[`+rule+`,{"action":"allow","target":"192.0.2.1","ports":[5432]}]}`, "pypi.test").want(0)
	check(`{"defaultAction":"allow","egress":[`+rule+`]}`, "").want(1, "egress[0]: default allow gets round")
	check(`{"egress":[`+rule+`,{"action":"allow","ports":[443]}]}`, "").want(1, "egress[2]: this rule gets round the HTTP rules")
	check(`{"egress":[`+rule+`]}`, "api.git.test").want(1, "egress[0]: allow.always:1 outranks this rule for api.git.test")
	check(`{"egress":[`+rule+`]}`, "*.test").want(1, "egress[0]: allow.always:1 outranks")
	check(`{"egress":[`+rule+`]}`, "192.0.2.0/24").want(1, "allow.always:1 gets round")
	check(`{"egress":[{"action":"allow","target":"a.test","ports":[22],"http":[{}]}]}`, "").want(1, "egress[0].ports: ", "MITMPROXY_EXTRA_PORTS")
}

func configMap(name, body string) string {
	return "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: " + name + ", namespace: ns}\n" + body
}

func TestCheckAManifest(t *testing.T) {
	var feed bytes.Buffer
	zip := gzip.NewWriter(&feed)
	fmt.Fprint(zip, "a.test\nb.test\n")
	zip.Close()
	check := func(documents ...string) result {
		return egress(t, "check", file(t, "cm.yaml", strings.Join(documents, "---\n")))
	}
	first := configMap("a", "data:\n  deny.always: |\n    "+metadataRule+"  reachable.ports.cap: '443'\n  allow.always:\n")
	check(first, "kind: Service\n", "", configMap("dashboard", "data: {panels: x}\n"),
		configMap("b", "data: {deny.always: c.test}\nbinaryData:\n  deny.always.gz: "+base64.StdEncoding.EncodeToString(feed.Bytes()))).
		want(0, "deny.always 1 0 0 0", "deny.always.gz 0 2 0 0", "deny.always@ns/b 0 1 0 0", "0 warnings")
	check(configMap("a", "data:\n  deny.always: |\n    # mine\n    10.0.0.0/33\n")).want(1, "cm.yaml:7: deny.always:2:")
	check(first, configMap("b", "data: {reachable.ports.cap: '22'}\n")).want(1, "an earlier ConfigMap has this key too")
	check(first, configMap("b", "data: {deny.alway: a.test}\n")).want(0, "deny.alway: ignored")
	check(first, "kind: configmap\ndata: {deny.always: a.test}\n").want(1, `rules need kind: ConfigMap, and this document has "configmap"`)
	check(configMap("a", "data:\n  deny.always: >\n    # mine\n    10.0.0.0/8\n")).want(0, `">" joins the lines`)
	for body, cause := range map[string]string{
		"data: {reachable.ports.cap: 443}":                       "put it in quotes",
		"data: {deny.always: [a.test]}":                          "not a list",
		"data: {deny.always: a.test, deny.always: b.test}":       "already defined",
		"data: {deny.always: ''}\nbinaryData: {deny.always: ''}": "under both",
		"binaryData: {deny.always: a.test}":                      "base64",
		"Data: {deny.always: a.test}":                            "no field of a ConfigMap",
		"data:\n\tdeny.always: a.test":                           "not tabs",

		"data: {deny.always: " + strings.Repeat("a", 1<<20+1) + "}": "1 MiB",
	} {
		check(configMap("a", body)).want(1, cause)
	}
	check("kind: Service\n").want(1, "no document here")
	run(t.Context(), t, `{"kind":"List","items":[{"kind":"ConfigMap","data":{"deny.always":"a.test\nb.test"}}]}`, "check", "-").want(0, "deny.always 0 2")
}

func TestFilesAsWindowsSavesThem(t *testing.T) {
	for name, text := range map[string]string{
		"cm.yaml": configMap("a", "data:\n  deny.always: |\n    a.test\n    b.test\n"),
		"p.json":  "{\n\"allow_out\": [\"a.test\", \"b.test\"]\n}\n",
	} {
		clean, _, _ := strings.Cut(egress(t, "check", file(t, name, text)).want(0, " 2").stdout, "\n\n")
		crlf := strings.ReplaceAll(text, "\n", "\r\n")
		utf16, _ := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(crlf)
		for _, saved := range []string{crlf, "\ufeff" + crlf, utf16} {
			if r := egress(t, "check", file(t, name, saved)).want(0); !strings.HasPrefix(r.stdout, clean) {
				t.Errorf("%q: got\n%s\nwant\n%s", saved, r.stdout, clean)
			}
		}
	}
}

func TestFlattenOpensNothingSilently(t *testing.T) {
	dir := folder(t, "deny.always", "10.0.0.0/8 # pods\n192.0.2.1-192.0.2.9\n||Ads.test^\n", "deny.always.hosts", "0.0.0.0 Bücher.test. b.test\n",
		"allow.always", "*.pypi.test ; mirror\n2001:db8::1\n", "reachable.ports.cap", "443 # web\n8000 - 9000\n", "leasable.cidrs", "192.168.0.0/17\n",
		"deny.action", "reject", "keep.leases", "true", "drop.established", "true", "config.web.json", `{"config":{"network_policy":{}}}`)
	r := egress(t, "check", "--flatten", dir).want(0,
		"not carried over: deny.action", "not carried over: keep.leases",
		"not carried over: leasable.cidrs", "not carried over: drop.established", "not carried over: config.web.json", "172.16.0.0/12 192.168.128.0/17")

	before, _ := lint.Check(dir, lint.Options{})
	after, err := lint.Check(file(t, "flat.yaml", r.stdout), lint.Options{})
	if err != nil || after.Overlay == nil {
		t.Fatalf("%v, %+v:\n%s", err, after, r.stdout)
	}
	meaning := func(r *lint.Result) (facts []string) {
		for i, list := range []*policy.List{&r.Overlay.Deny, &r.Overlay.Allow} {
			facts = append(facts, fmt.Sprint(i, slices.Collect(list.Ranges()), r.Overlay.PortCap))
			for pattern := range list.Patterns() {
				facts = append(facts, fmt.Sprint(i, pattern))
			}
		}
		return slices.Sorted(slices.Values(facts))
	}
	if !slices.Equal(meaning(before), meaning(after)) {
		t.Errorf("before %q\nafter %q", meaning(before), meaning(after))
	}

	var flat struct{ Files map[string]string }
	if err := json.Unmarshal([]byte(egress(t, "check", "--flatten", "--json", dir).stdout), &flat); err != nil || len(flat.Files) != 3 {
		t.Fatal(err, flat)
	}
	plainName := regexp.MustCompile(`^(\*\.)?[a-z0-9.-]+\.test$`)
	for _, line := range strings.Split(strings.TrimSpace(flat.Files["deny.always"]+flat.Files["allow.always"]), "\n") {
		if _, err := netip.ParsePrefix(line); err != nil && !plainName.MatchString(line) {
			t.Errorf("OpenSandbox's egress would misread %q", line)
		}
	}
	if got := egress(t, "check", "--flatten", "--key", "reachable.ports.cap", dir).stdout; got != "443\n8000-9000\n" {
		t.Errorf("the cap is %q", got)
	}
	if got := egress(t, "check", "--flatten", file(t, "list.txt", "||a.test^\n")).stdout; got != "*.a.test\na.test\n" {
		t.Errorf("one file gives %q", got)
	}
}
