package policy_test

import (
	"strings"
	"testing"

	"github.com/miekg/dns"

	"fastlet-egress/internal/policy"
)

var longestName = strings.Repeat(strings.Repeat("a", 63)+".", 3) + strings.Repeat("b", 61)

var goodTargets = map[string]string{
	"192.0.2.1":             "192.0.2.1",
	"::ffff:192.0.2.1":      "192.0.2.1",
	"2001:DB8:0::1":         "2001:db8::1",
	"10.1.2.3/8":            "10.0.0.0/8",
	"::ffff:10.0.0.0/104":   "10.0.0.0/8",
	"::/0":                  "::/0",
	"::/80":                 "::/80",
	"192.0.2.1 - 192.0.2.9": "192.0.2.1-192.0.2.9",
	"192.0.2.0-192.0.2.255": "192.0.2.0/24",
	"A.Test.":               "a.test",
	"*.A.test":              "*.a.test",
	"Results*.Blob.test.":   "results*.blob.test",
	"*-a.bücher.test":       "*-a.xn--bcher-kva.test",
	"db*.internal":          "db*.internal",
	"a*b.example.co.uk":     "a*b.example.co.uk",
	"localhost":             "localhost",
	"_srv.r3---sn.test":     "_srv.r3---sn.test",
	"1.2.3.4.test":          "1.2.3.4.test",
	"*.BÜCHER.test":         "*.xn--bcher-kva.test",
	"xn--bcher-kva.test":    "xn--bcher-kva.test",
	"ａ\u3002test":           "a.test",
	longestName + ".":       longestName,
}

var badTargets = map[string]string{
	"":                            "empty label",
	".a.test":                     "empty label",
	"a.test..":                    "empty label",
	"*":                           "wildcard",
	"*github.com":                 "other people's domains under com",
	"shop*.co.uk":                 "under co.uk",
	"a*.ck":                       "under ck",
	"a*":                          "wildcard",
	"a*.":                         "wildcard",
	"a*b*.c.test":                 "wildcard",
	"*.a*.test":                   "wildcard",
	"a.b*.test":                   "wildcard",
	"10.0.0.*":                    "wildcard",
	"1*.0.0.1":                    "neither",
	"bü*.a.test":                  "only ASCII",
	"a.*.test":                    "wildcard",
	"*.*.test":                    "wildcard",
	"10.0.0.0/33":                 "0 to 32",
	"::/129":                      "0 to 128",
	"a.test/path":                 `before "/"`,
	"fe80::1%eth0/64":             `before "/"`,
	"fe80::1%eth0":                "cannot contain",
	"https://a.test":              "URL",
	"a.test:443":                  "port",
	"[::1]:443":                   "port",
	"10.0.0.256":                  "neither",
	"10.0.0":                      "neither",
	"010.0.0.1":                   "neither",
	"10.0.0.1-9":                  "neither",
	"10.0.0.9-10.0.0.1":           "low to high",
	"10.0.0.1-::2":                "one address family",
	"a b.test":                    "cannot contain",
	"a\x1b[2J.test":               `\x1b`,
	"\xff.test":                   "international",
	longestName + "b":             "at most 253",
	strings.Repeat("a", 64) + ".": "at most 63",
}

func TestParseTarget(t *testing.T) {
	for text, want := range goodTargets {
		if got, err := policy.ParseTarget(text); err != nil || got.String() != want {
			t.Errorf("%q: %v, %v; want %s", text, got, err, want)
		}
	}
	for text, want := range badTargets {
		if got, err := policy.ParseTarget(text); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: %v, %v; want an error with %q", text, got, err, want)
		}
	}
}

var wireNames = map[string]policy.Name{
	".":                    "",
	"WWW.A.Test.":          "www.a.test",
	`\065.test.`:           "a.test",
	`evil\.a.test.`:        `evil\046a.test`,
	`a\ b\027.test.`:       `a\032b\027.test`,
	`b\195\188cher.test.`:  "xn--bcher-kva.test",
	`a\227\128\130b.test.`: `a\227\128\130b.test`, // an ideographic full stop must not part the label
	"*.a.test.":            `\042.a.test`,
}

func TestNameFromDNS(t *testing.T) {
	for text, want := range wireNames {
		if got := policy.NameFromDNS(text); got != want {
			t.Errorf("%q: %q, want %q", text, got, want)
		}
	}
}

func TestBelow(t *testing.T) {
	for name, want := range map[policy.Name]bool{"x.a.test": true, "y.x.a.test": true, "a.test": false, "xa.test": false, "test": false, `x\046a.test`: false} {
		if name.Below("a.test") != want {
			t.Errorf("%q below a.test: want %t", name, want)
		}
	}
}

func printable(text string) bool {
	return !strings.ContainsFunc(text, func(r rune) bool { return r < ' ' || r == 0x7f })
}

func FuzzParseTarget(f *testing.F) {
	for _, table := range []map[string]string{goodTargets, badTargets} {
		for text := range table {
			f.Add(text)
		}
	}
	f.Fuzz(func(t *testing.T, text string) {
		target, err := policy.ParseTarget(text)
		if err != nil {
			if !printable(err.Error()) {
				t.Fatalf("the error is not safe to print: %q", err)
			}
			return
		}
		if again, err := policy.ParseTarget(target.String()); err != nil || again != target {
			t.Fatalf("%v reads back as %v, %v", target, again, err)
		}
		// A rule must match the name as a query spells it.
		if name := target.Pattern.Name; target.IsName() && !target.Pattern.HasStar() && policy.NameFromDNS(strings.ToUpper(name.FQDN())) != name {
			t.Fatalf("no query matches %q", name)
		}
	})
}

func FuzzNameFromDNS(f *testing.F) {
	for text := range wireNames {
		wire := make([]byte, 256)
		f.Add(wire[:must(dns.PackDomainName(text, wire, 0, nil, false))])
	}
	f.Fuzz(func(t *testing.T, wire []byte) {
		text, _, err := dns.UnpackDomainName(wire, 0)
		if err != nil {
			return
		}
		name := policy.NameFromDNS(text)
		if !printable(string(name)) || policy.NameFromDNS(name.FQDN()) != name {
			t.Fatalf("%q gives %q, which is not in its one spelling", text, name)
		}
		// Otherwise a label could pose as two, and slip under a wildcard.
		if labels := strings.Count(name.FQDN(), "."); name != "" && labels != dns.CountLabel(text) {
			t.Fatalf("%q gives %q, with %d labels", text, name, labels)
		}
	})
}
