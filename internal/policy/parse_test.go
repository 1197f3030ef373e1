package policy_test

import (
	"fmt"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"fastlet-egress/internal/policy"
)

const denyAll = `{"egress":null,"defaultAction":"deny"}`

var goodPolicies = []struct {
	text, back   string // back is empty if it is the text
	dialect      policy.Dialect
	defaultAllow bool
}{
	{"", denyAll, policy.OpenSandbox, false},
	{" null\n", denyAll, policy.OpenSandbox, false},
	{"\ufeff{}", denyAll, policy.OpenSandbox, false},
	{`{"DEFAULTACTION":" Allow ","egress":[]}`, `{"egress":[],"defaultAction":"allow"}`, policy.OpenSandbox, true},
	{
		`{"egress":[{"target":" B.Test. ","ports":[]},{"action":"ALLOW","ports":[443,80]},{"action":"allow","target":"10.1.2.3/8"}]}`,
		`{"egress":[{"action":"deny","target":"B.Test."},{"action":"allow","target":"","ports":[443,80]},{"action":"allow","target":"10.1.2.3/8"}],"defaultAction":"deny"}`,
		policy.OpenSandbox, false,
	},
	{`{"egress":[{"action":"allow","target":"f*.a.test","ports":[21,"40000-50000","20-22"]}],"defaultAction":"deny"}`, "", policy.OpenSandbox, false},
	{`{"allow_out":[]}`, "", policy.AllowOut, true},
	{`{"allow_out":null}`, `{"allow_internet_access":true}`, policy.AllowOut, true},
	{`{"deny_out":["a.test"]}`, "", policy.AllowOut, true},
	{`{"allow_internet_access":false}`, "", policy.AllowOut, false},
	{`{"allow_out":["b.test:443","[2001:db8::1]:80","2001:db8::1:80"],"allow_internet_access":true}`, "", policy.AllowOut, false},
	{`{"dns":["192.0.2.53"],"egress_ip":["10.0.0.0/8"]}`, "", policy.Tenant, false},
	{`{"dns":null}`, `{"egress_ip":[]}`, policy.Tenant, false},
	{`{"sandbox_config_id":"team-a.v2"}`, "", policy.ConfigRef, false},
}

func TestPoliciesReadBack(t *testing.T) {
	for _, c := range goodPolicies {
		if c.back == "" {
			c.back = c.text
		}
		p, err := policy.Parse([]byte(c.text))
		if err != nil {
			t.Errorf("%s: %v", c.text, err)
		} else if p.String() != c.back || p.Dialect() != c.dialect || p.DefaultAllow() != c.defaultAllow {
			t.Errorf("%s: %s, dialect %d, default allow %t; want %+v", c.text, p, p.Dialect(), p.DefaultAllow(), c)
		}
	}
}

var badPolicies = map[string]string{
	"{\n \"egress\": [,]}":      "invalid JSON at line 2, column 13",
	`{} {}`:                     "invalid JSON",
	`[]`:                        "policy: want an object",
	`{"egres":[]}`:              "egres: unknown field",
	`{"egress":[],"Egress":[]}`: "egress: given twice",
	`{"defaultAction":"alow"}`:  `defaultAction: want "allow" or "deny"`,
	`{"defaultAction":true}`:    `defaultAction: want "allow" or "deny"`,
	`{"egress":{}}`:             "egress: want a list",
	`{"egress":[null]}`:         "egress[0]: want an object",
	`{"egress":[{"target":"a.test"},{"action":"allow"}]}`: "egress[1].target: a rule needs",
	`{"egress":[{"target":"a.test","port":443}]}`:         "egress[0].port: unknown field",
	`{"egress":[{"target":"a.test","action":"permit"}]}`:  "egress[0].action: want",
	`{"egress":[{"target":"a.test:443"}]}`:                `egress[0].target: "a.test:443": a target cannot have a port`,
	`{"egress":[{"target":"10.0.0.1-10.0.0.9"}]}`:         "egress[0].target: a policy takes addresses and CIDRs",
	`{"egress":[{"target":"a.test","ports":[1]}]}`:        "egress[0].ports: a name is denied as a whole",
	`{"egress":[{"ports":[80,0]}]}`:                       "egress[0].ports[1]: 0 is outside",
	`{"egress":[{"ports":[65536]}]}`:                      "egress[0].ports[0]: 65536 is outside",
	`{"egress":[{"ports":[80,80]}]}`:                      "egress[0].ports[1]: 80 is given twice",
	`{"egress":[{"ports":["80"]}]}`:                       "egress[0].ports[0]: want a whole number without quotes",
	`{"egress":[{"ports":[null]}]}`:                       "egress[0].ports[0]: want a whole number",
	`{"egress":[{"ports":"1-2"}]}`:                        "egress[0].ports: want a list",
	`{"egress":[{"ports":["9-1"]}]}`:                      `egress[0].ports[0]: "9-1": the low end`,
	`{"egress":[{"ports":["0-9"]}]}`:                      `egress[0].ports[0]: "0-9": want a port`,
	`{"egress":[{"ports":["1-65536"]}]}`:                  `egress[0].ports[0]: "1-65536": want a port`,
	`{"egress":[],"deny_out":[]}`:                         "egress and deny_out: these fields belong to different dialects",
	`{"dns":[],"sandbox_config_id":"a"}`:                  "dns and sandbox_config_id: these fields",
	`{"allow_out":"a.test"}`:                              "allow_out: want a list of strings",
	`{"allow_out":["a.test",null]}`:                       "allow_out[1]: ",
	`{"deny_out":["https://a.test:443"]}`:                 "deny_out[0]: ",
	`{"deny_out":["a.test:65536"]}`:                       "deny_out[0]: ",
	`{"allow_internet_access":"false"}`:                   "allow_internet_access: want true or false",
	`{"dns":["192.0.2.53:53"]}`:                           `dns[0]: "192.0.2.53:53": want a bare address`,
	`{"egress_ip":["a.test"]}`:                            `egress_ip[0]: "a.test": want an address or a CIDR`,
	`{"sandbox_config_id":"../a"}`:                        "sandbox_config_id: ",
	`{"sandbox_config_id":null}`:                          "sandbox_config_id: ",
	`{"\u001b[2J":1}`:                                     `\x1b[2J: unknown field`,
}

func TestErrorsNameTheField(t *testing.T) {
	for text, want := range badPolicies {
		if _, err := policy.Parse([]byte(text)); err == nil || !strings.HasPrefix(err.Error(), want) {
			t.Errorf("%s: %v; want %s", text, err, want)
		}
	}
}

// series joins count items, each made from its number.
func series(count int, separator string, item func(int) string) string {
	items := make([]string, count)
	for i := range items {
		items[i] = item(i)
	}
	return strings.Join(items, separator)
}

func TestLimits(t *testing.T) {
	ports := func(from, count int) string {
		return series(count, ",", func(i int) string { return fmt.Sprint(from + i) })
	}
	for _, c := range []struct {
		limit int
		text  func(count int) string
		want  string
	}{
		{256, func(n int) string { return "deny; allow - " + ports(1, n) }, "at most 256 ports"},
		{10, func(n int) string {
			return `{"dns":[` + series(n, ",", func(i int) string { return fmt.Sprintf(`"192.0.2.%d"`, i) }) + `]}`
		}, "at most 10 servers"},
		{policy.MaxRules, func(n int) string {
			return `{"allow_out":[` + series(n, ",", func(i int) string { return fmt.Sprintf(`"h%d.test"`, i) }) + `]}`
		}, "at most 16384 rules"},
	} {
		if _, err := policy.Parse([]byte(document(c.text(c.limit)))); err != nil {
			t.Errorf("at the limit: %v", err)
		}
		if _, err := policy.Parse([]byte(document(c.text(c.limit + 1)))); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("past the limit: %v; want %s", err, c.want)
		}
	}
}

func TestAFullPolicyOfAddresses(t *testing.T) {
	const denies = policy.MaxRules - 1
	rules := evaluatorOf("allow; " + series(denies, "; ", func(i int) string { return fmt.Sprintf("deny 198.18.%d.%d", i/128, i%128*2) }) + "; allow 198.18.1.0")
	if plan := rules.Policy.Addresses(); len(plan.Deny) != denies || len(plan.Allow) > 0 {
		t.Errorf("%d denied and %d allowed ranges, want %d and none", len(plan.Deny), len(plan.Allow), denies)
	}
	want := []string{"egress[16383]: 198.18.1.0/32 can never match, because egress[128] overrules it"}
	if got := rules.Warnings(); !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestWarnings(t *testing.T) {
	for text, want := range map[string][]string{
		"deny; deny x.a.test; allow *.a.test; allow a.test":          nil,
		"deny; allow 10.1.0.0/16; deny 10.0.0.0/8; allow - 443,5432": nil,
		"deny; allow 0.0.0.0/0; deny 10.0.0.0/8; deny - 25":          nil,
		"deny; deny 10.0.0.0/8 80; allow 10.1.0.0/16 80,443":         nil,
		`{"allow_out":["*.a.test"],"deny_out":["a.test"]}`:           nil,

		"deny; allow *.a.test; deny x.a.test":                                              {"egress[1]: x.a.test can never match, because egress[0] matches first"},
		"deny; deny *.test; allow *.a.test":                                                {"egress[1]: *.a.test can never match"},
		"deny; deny 10.0.0.0/8; allow 10.1.0.0/16":                                         {"egress[1]: 10.1.0.0/16 can never match, because egress[0] overrules it"},
		"deny; allow 10.0.0.0/8; deny 10.0.0.0/8":                                          {"egress[1]: 10.0.0.0/8 can never match"},
		"deny; allow 10.0.0.1 80; deny - 80,443":                                           {"egress[0]: 10.0.0.1/32 can never match, because egress[1] overrules it"},
		"deny; allow - 5432; allow a.test 22":                                              {"egress[1]: can never match, because its ports lie outside", "egress[0]: can never match"},
		"deny; allow a.test 80; allow a.test 443; allow b*.a.test":                         nil,
		"deny; allow a.test 80-443; allow a.test 443":                                      {"egress[1]: a.test can never match"},
		"deny; allow a.test 80; allow a.test":                                              {"egress[1]: a.test can never match"},
		"deny; allow a.test 80; deny *.test; allow a.test 443":                             {"egress[2]: a.test can never match"},
		"deny; allow r*.a.test; allow res*.a.test; allow *s.a.test":                        {"egress[1]: res*.a.test can never match"},
		"deny; deny a*.github.io; allow b*.github.io":                                      {"egress[1]: b*.github.io can match a stranger's host"},
		`{"allow_out":["always.test","a.test","192.0.2.1"],"allow_internet_access":false}`: {"allow_out[1]: names can never resolve"},
		`{"allow_out":["a.test","192.0.2.53"],"allow_internet_access":false}`:              nil,
		`{"allow_out":["a.test:443"]}`:                                                     {"allow_out[0]: the port :443 is ignored"},
		`{"allow_out":["a.test"],"deny_out":["0.0.0.0/0"]}`:                                {"deny_out covers all of allow_out"},
	} {
		rules := evaluatorOf(text)
		rules.Overlay.PortCap = policy.PortsOf(80, 443)
		if got := rules.Warnings(); !slices.EqualFunc(got, want, strings.HasPrefix) {
			t.Errorf("%s: %q, want %q", text, got, want)
		}
	}
	if got := evaluatorOf("deny" + strings.Repeat("; allow a.test", 31)).Warnings(); len(got) != 21 || got[20] != "and 10 more" {
		t.Errorf("30 warnings are listed as %q", got)
	}
}

func TestTheManualsExamplesAreValid(t *testing.T) {
	examples := regexp.MustCompile("(?s)```json\n(.*?)```").FindAllSubmatch(must(os.ReadFile("../../docs/policies.md")), -1)
	if len(examples) == 0 {
		t.Fatal("found no example")
	}
	for _, example := range examples {
		if warnings := evaluatorOf(string(example[1])).Warnings(); len(warnings) > 0 {
			t.Errorf("%s: %q", example[1], warnings)
		}
	}
}

func FuzzParse(f *testing.F) {
	for _, c := range goodPolicies {
		f.Add(c.text)
	}
	for text := range badPolicies {
		f.Add(text)
	}
	f.Add(document("allow; allow 10.1.0.0/16 80; deny 10.0.0.0/8; allow ::/80; deny ::/64 22; deny *.a.test"))
	f.Fuzz(func(t *testing.T, text string) {
		p, err := policy.ParseLenient([]byte(text))
		if _, strict := policy.Parse([]byte(text)); (strict == nil) != (err == nil && p.CheckReplaces(nil) == nil) {
			t.Fatalf("the strict parser says %v, and the lenient one %v", strict, err)
		}
		if err != nil {
			if !printable(err.Error()) {
				t.Fatalf("the error is not safe to print: %q", err)
			}
			return
		}
		// A restart reads the policy from what it reads back as.
		again, err := policy.ParseLenient([]byte(p.String()))
		if err != nil {
			t.Fatalf("%s does not read back: %v", p, err)
		}
		meaning := func(p *policy.Policy) string {
			return fmt.Sprint(p, p.Dialect(), p.Len(), p.DefaultAllow(), p.Addresses())
		}
		if meaning(again) != meaning(p) {
			t.Fatalf("%s reads back as %s", meaning(p), meaning(again))
		}
		checkPlanShape(t, p.Addresses())
	})
}
