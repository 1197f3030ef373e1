package overlay

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"unicode"
)

const aAndBelow = "*.a.test a.test"

// blockLists gives the rules that each list holds.
var blockLists = map[string]string{
	"address=/a.test/0.0.0.0":                        aAndBelow,
	"address=/.A.test/#":                             aAndBelow,
	"address=/a.test/:: # ads":                       aAndBelow,
	"local=/a.test/":                                 aAndBelow,
	"server=/a.test/b.test/":                         "*.a.test *.b.test a.test b.test",
	"address=/*.a.test/":                             "*.a.test",
	"server:\n\tlocal-zone: \"a.test.\" always_null": aAndBelow,
	"server: local-zone: a.test static":              aAndBelow,
	"local-data: 'a.test. 60 IN AAAA ::'":            "a.test",
	"local-zone: \"a.test\" redirect\nlocal-data: \"a.test A 0.0.0.0\"": aAndBelow,

	`zone "a.test" { type master; notify no; file "null.zone.file"; };`:                      aAndBelow,
	`zone "a.test" IN {type primary ; file "/etc/type forward" ; }; // ads`:                  aAndBelow,
	"zone \"a.test\"\n{\n allow-query { any; };\n type master;\n file \"null\";\n};\nb.test": aAndBelow + " b.test",
	"zone \"a.test\" {\n type master;\nb.test":                                               aAndBelow + " b.test",

	"zone\u00a0\"a.test\" { type\u00a0master; };": aAndBelow,

	"a.test CNAME .\n*.a.test 60 IN CNAME *.;why":                                                           aAndBelow,
	"$TTL 2h\n@ IN SOA ns. admin. (\n 1 ; serial\n 6h\n 1h 1w\n 2h\n)\n  IN NS ns.\na.test cname .":         "a.test",
	"@ SOA (\nns.test.\nadmin.test.\n1 1 1 1 1 )\nNS ns\nns A 127.0.0.1\na.test A 0.0.0.0\n AAAA ::":        "a.test",
	"@ SOA ns. admin. ( 1 1\na.test CNAME rpz-drop.\nb.test":                                                "a.test b.test",
	"  @ SOA ns. admin. 1 1 1 1 1\n  a.test CNAME .":                                                        "a.test",
	"zone CNAME .\nin CNAME .":                                                                              "in zone",
	"$ORIGIN rpz.test.\n@ SOA ns. admin. 1 1 1 1 1\na.test CNAME .\n*.a.test.RPZ.test. CNAME .":             aAndBelow,
	"rpz.test. 60 IN SOA ns. admin. 1 1 1 1 1\nrpz.test. 60 IN NS ns.\na.test.rpz.test. 60 IN CNAME .":      "a.test",
	"$ORIGIN .\nrpz SOA ns. admin. 1 1 1 1 1\n$ORIGIN test.rpz.\na CNAME .\n$ORIGIN a.test.rpz.\n* CNAME .": aAndBelow,
	"24.0.2.0.192.rpz-ip CNAME .\n32.zz.db8.2001.rpz-ip CNAME .\n128.1.zz.fd00.rpz-ip CNAME .":              "192.0.2.0/24 2001:db8::/32 fd00::1",

	"create bad hash:net family inet maxelem 65536\nadd bad 192.0.2.0/24\nadd bad ::2 timeout 9 comment \"a nomatch #1\"": "192.0.2.0/24 ::2",
}

func TestBlockListsOfOtherPrograms(t *testing.T) {
	for text, want := range blockLists {
		for _, key := range []string{feed, KeyDeny} {
			for _, saved := range []string{text, "\ufeff" + strings.ReplaceAll(text, "\n", "\r\n\r\n")} {
				revision, report := Parse(filesOf(key, saved))
				if len(report.Errors)+len(report.Warnings) > 0 {
					t.Errorf("%q: %v %v", saved, report.Errors, report.Warnings)
					continue
				}
				same(t, text, listed(revision.Overlay.Deny), want)
			}
		}
	}
}

// unreadLines gives what the warning about each line has to say.
var unreadLines = map[string]string{
	"server=/a.test/192.0.2.53":              "forwards names",
	"server=/a.test/127.0.0.1#5353":          "forwards names",
	"ipset=/a.test/vpn":                      "fills a set",
	"address=/#/":                            "'#'",
	"address=/*a.test/":                      "'*'",
	"address=/a.test":                        "is written address=/name/",
	"server=/a.test/#":                       "exceptions",
	`local-zone: "a.test" transparent`:       "exceptions",
	`local-zone: "a.test" block_a`:           "not a type",
	`local-zone: "a.test"`:                   "a name and a type",
	`local-data: "a.test TXT hello"`:         "A or AAAA",
	"zone \"a.test\" {\n type forward;\n};":  "master or primary",
	`zone "a.test" { in-view other; };`:      "master or primary",
	`zone "a.test" {}; zone "b.test" {};`:    "one BIND zone",
	"a.test CNAME rpz-passthru.":             "exceptions",
	"a.test CNAME a.test.":                   "exceptions",
	"ns.test.rpz-nsdname CNAME .":            "name servers",
	"a*.b.test CNAME .":                      "'*'",
	"$ORIGIN rpz.\na.test. CNAME .":          "outside the response policy zone",
	"$INCLUDE more.zone":                     "named-compilezone",
	"33.0.2.0.192.rpz-ip CNAME .":            "prefix length",
	"add bad 192.0.2.1 nomatch":              "exceptions",
	"add bad 192.0.2.1,tcp:80":               "no port",
	"||a.test^$third-party":                  "adblock",
	"||a.test^$important,badfilter":          "adblock",
	"||a.test/x.exe^$all":                    "adblock",
	"||ad*.a.test^":                          "adblock",
	"192.0.2.0/24,XX,Town":                   "cut -d, -f1",
	`"1","a.test"`:                           "CSV",
	"a.test;malware":                         "CSV with semicolons",
	"192.0.2.1 5":                            "table",
	"192.0.2.0\t192.0.2.255\t24\tOWNER.TEST": "table",
	"| a.test | malware |":                   "table",
	`{"cidr":"192.0.2.0/24","id":"1"}`:       "JSON",
	`{"$schema":"x"}`:                        "JSON",
	`  "ip_prefix": "192.0.2.0/24",`:         "JSON",
	`["` + strings.Repeat("a", 70_000):       "JSON",
	"192.000.002.000/24":                     "padded with zeros",
	"\x1b[01;31ma.test\x1b[m":                "colour codes",
	"- a.test":                               "YAML",
	`(^|\.)a\.test$`:                         "regular expression",
	`/ads[0-9]+/`:                            "regular expression",
	`.*\.a\.test`:                            "regular expression",
}

func TestWhatIsNotReadIsNamedAndBlocksNothing(t *testing.T) {
	for line, want := range unreadLines {
		revision, report := mustParse(t, feed, "good.test\n"+line)
		same(t, line, listed(revision.Overlay.Deny), "good.test")
		same(t, line, report.File(feed).Skipped, 1)
		mentions(t, report.Warnings, want)
	}
	for saved, want := range map[string]string{"\x28\xb5\x2f\xfd$A": "zstd -d", "\xfd7zXZ\x00": "xz -d", "BZh91AY&SYa": "bzip2 -d", "PK\x03\x04": "unzip"} {
		_, report := Parse(filesOf(feed, saved))
		mentions(t, report.Err(), want)
	}
}

func TestADottedPatternInAnAdblockListIsNoDomain(t *testing.T) {
	revision, _ := mustParse(t, feed, ".a.test.\n||192.0.2.1^\n.www.bank.")
	same(t, "rules", listed(revision.Overlay.Deny), "*.a.test 192.0.2.1 a.test")
}

func TestLinesThatAreReadWithAWarning(t *testing.T) {
	for _, c := range []struct{ key, line, warning string }{
		{feed, "address=/a.test/192.0.2.1", "real address"},
		{feed, "a.test CNAME garden.test.", "real address"},
		{feed, "0.0.0.0/0", "whole address family"},
		{feed, "::/0", "whole address family"},
		{feed, "||zip^", "whole top-level domain"},
		{feed, "*.zip", "whole top-level domain"},
		{KeyAllow, "docs*.github.io", "anyone can take a name"},
	} {
		_, report := mustParse(t, c.key, c.line)
		same(t, c.line, report.File(c.key).Entries(), 1)
		mentions(t, report.Warnings, c.warning)
	}
}

func TestARegularExpressionOutsideAFeedLoadsButFailsCheck(t *testing.T) {
	for key, want := range map[string]bool{KeyDeny: true, KeyAllow: true, feed: false} {
		_, report := mustParse(t, key, `^(.+\.)?paste\.test$`)
		if len(report.Warnings) != 1 || report.Warnings[0].FailsCheck != want {
			t.Errorf("%s: %#v", key, report.Warnings)
		}
	}
}

func FuzzBlockLists(f *testing.F) {
	for _, table := range []map[string]string{blockLists, unreadLines} {
		for text := range table {
			f.Add(text[:min(len(text), 256)])
		}
	}
	f.Fuzz(func(t *testing.T, text string) {
		// The first line keeps the text from passing for another encoding, and the
		// rules at the end outnumber its bad lines.
		var last strings.Builder
		for i := range 3 + strings.Count(text, "\n") + strings.Count(text, "\r") {
			fmt.Fprintf(&last, "\nlast%d.test", i)
		}
		revision, report := Parse(filesOf(feed, "# list\n"+text+last.String()))
		for _, problem := range slices.Concat(report.Errors, report.Warnings) {
			if strings.ContainsFunc(problem.String(), unicode.IsControl) {
				t.Errorf("unsafe to print: %q", problem)
			}
		}
		must(t, report.Err())
		if _, denied := revision.Overlay.Deny.MatchName("last2.test"); !denied {
			t.Error("an unfinished statement swallowed the rest of the file")
		}
		// Whatever was read must be expressible in the plain grammar.
		plain := strings.ReplaceAll(listed(revision.Overlay.Deny), " ", "\n")
		again, _ := mustParse(t, KeyDeny, plain)
		same(t, "rules", listed(again.Overlay.Deny), listed(revision.Overlay.Deny))
	})
}
