package overlay

import (
	"bytes"
	"compress/gzip"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"unicode"

	"github.com/google/go-cmp/cmp"
	"go.uber.org/goleak"
	utf "golang.org/x/text/encoding/unicode"

	"fastlet-egress/internal/policy"
)

const feed = KeyDeny + ".feed"

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// filesOf takes keys and contents in turn.
func filesOf(pairs ...string) Files {
	files := Files{}
	for pair := range slices.Chunk(pairs, 2) {
		files[pair[0]] = []byte(pair[1])
	}
	return files
}

func mustParse(t testing.TB, pairs ...string) (Revision, Report) {
	t.Helper()
	revision, report := Parse(filesOf(pairs...))
	must(t, report.Err())
	return revision, report
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func same[T any](t testing.TB, what string, got, want T) {
	t.Helper()
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("%s (-want +got):\n%s", what, diff)
	}
}

func mentions(t testing.TB, got any, wants ...string) {
	t.Helper()
	for _, want := range wants {
		if !strings.Contains(fmt.Sprint(got), want) {
			t.Errorf("%q is not in: %v", want, got)
		}
	}
}

func listed(list policy.List) string {
	var texts []string
	for addrs := range list.Ranges() {
		texts = append(texts, policy.Target{Addrs: addrs}.String())
	}
	for pattern := range list.Patterns() {
		texts = append(texts, pattern.String())
	}
	slices.Sort(texts)
	return strings.Join(texts, " ")
}

func zipped(t testing.TB, text string, level int) string {
	t.Helper()
	var out bytes.Buffer
	writer, err := gzip.NewWriterLevel(&out, level)
	must(t, err)
	_, err = writer.Write([]byte(text))
	must(t, err)
	must(t, writer.Close())
	return out.String()
}

func utf16(t testing.TB, text string, order utf.Endianness, mark utf.BOMPolicy) string {
	t.Helper()
	encoded, err := utf.UTF16(order, mark).NewEncoder().String(text)
	must(t, err)
	return encoded
}

var goodLines = map[string]string{
	"10.1.2.3/8":                         "10.0.0.0/8",
	"192.0.2.1-192.0.2.9":                "192.0.2.1-192.0.2.9",
	"0.0.0.0 - 0.0.0.6":                  "0.0.0.0-0.0.0.6",
	"2001:DB8::/32":                      "2001:db8::/32",
	"\t A.Test. \u00a0":                  "a.test",
	"\ufeffa.test\u200b":                 "a.test",
	"*.bücher.test":                      "*.xn--bcher-kva.test",
	"192.0.2.0/24 ; SBL1":                "192.0.2.0/24",
	"192.0.2.1\t## costs $5 ^":           "192.0.2.1",
	"# a.test":                           "",
	"; a.test":                           "",
	"! a.test":                           "",
	"[Adblock Plus 2.0]":                 "",
	"0.0.0.0 a.test\tb.test # ads":       "a.test b.test",
	"127.0.0.1 localhost a.test":         "a.test",
	":: a.test":                          "a.test",
	"0 a.test":                           "a.test",
	"0.0.0.0 0.0.0.0":                    "",
	"255.255.255.255 broadcasthost":      "",
	"fe80::1%lo0 localhost":              "",
	"ff02::1 ip6-allnodes":               "",
	"||a.test^":                          "*.a.test a.test",
	"||a.test^$all":                      "*.a.test a.test",
	"||a.test^$important,all":            "*.a.test a.test",
	"||192.0.2.1^$all":                   "192.0.2.1",
	".A.test":                            "*.a.test a.test",
	"ads*.a.test":                        "ads*.a.test",
	"||*.a.test^":                        "*.a.test",
	"||192.0.2.1^":                       "192.0.2.1",
	"a.test # \xe9 is Latin-1, and idle": "a.test",
}

func TestGoodLines(t *testing.T) {
	for line, want := range goodLines {
		for _, key := range []string{KeyDeny, feed} {
			revision, report := mustParse(t, key, "\n"+line)
			same(t, line, listed(revision.Overlay.Deny), want)
			same(t, line, report.Warnings, nil)
		}
		revision, _ := mustParse(t, KeyAllow, line)
		same(t, line, listed(revision.Overlay.Allow), want)
	}
}

func TestBadLinesAreNamed(t *testing.T) {
	for _, c := range []struct{ key, line, cause string }{
		{KeyDeny, "10.0.0.0/33", "prefix length"},
		{KeyDeny, "https://a.test/", "URL"},
		{KeyDeny, "a.test:443", "port"},
		{KeyDeny, "10.0.0.256", "neither"},
		{KeyDeny, "10.0.0.1 10.0.0.2", "one target a line"},
		{KeyDeny, "10.0.0.0/8 pods", "one target a line"},
		{KeyDeny, "10.0.0.1 local", "one target a line"},
		{KeyDeny, "a.test b.test", "one target a line"},
		{KeyDeny, "10.1.2.3 db.test", "is the address meant"},
		{KeyAllow, "10.1.2.3 db.test", "is the address meant"},
		{KeyDeny, "0.0.0.0 a.test 10.0.0.2", "lists names"},
		{KeyDeny, "*github.com", "other people's domains"},
		{KeyDeny, ".ads*.a.test", "'*'"},
		{KeyDeny, "..a.test", "empty label"},
		{KeyDeny, "// a.test", "one target a line"},
		{KeyAllow, "address=/a.test/", "line of a block list"},
		{KeyAllow, "a.test CNAME rpz-passthru.", "line of a block list"},
		{KeyDeny, "a.test#note", "'#'"},
		{KeyDeny, "a.test\x1b[2J", `\x1b`},
		{KeyDeny, strings.Repeat("a", 3*MaxLineLength), "a line has at most"},
		{KeyPortCap, "https", "want a port"},
		{KeyPortCap, "80 443", "want a port"},
		{KeyPortCap, "||443^", "want a port"},
		{KeyLeasable, "a.test", "only addresses"},
		{KeyLeasable, "0.0.0.0 a.test", "cannot contain"},
		{KeyLogSkip, "10.0.0.0/8", "only names"},
		{KeyDropEstablished, "yes", "true or false"},
	} {
		revision, report := Parse(filesOf(c.key, "# note\n"+c.line+"\r\n\n?\n"))
		same(t, "errors", len(report.Errors), 2)
		mentions(t, report.Err(), c.key+":2: ", c.cause, c.key+":4: ")
		same(t, "no overlay", revision.Overlay == nil, true)
	}
	_, report := Parse(filesOf(KeyDropEstablished, "true\nfalse"))
	mentions(t, report.Err(), "drop.established:2")
}

func TestEveryKey(t *testing.T) {
	revision, report := mustParse(t,
		KeyDeny, "# note\n10.0.0.0/8\na.test", feed, "10.0.0.0/8\n||b.test^", KeyAllow, "c.test",
		KeyPortCap, "443 # TLS\n80 - 90\n85", KeyLeasable, "10.96.0.0/12", KeyDropEstablished, "# lock\n TRUE\r\n",
		KeyLogSkip, "*.svc.test", "config.team.a.json", "{not parsed",
		"deny.alway", "x.test", "deny.always.swp", "x.test", "deny.always.f.BAK", "x.test", "deny.always.f~", "x.test",
		"deny.always.\x1b", "x.test", "config..json", "{}")
	rules := revision.Overlay
	same(t, "lists",
		[]string{listed(rules.Deny), listed(rules.Allow), listed(rules.Leasable), listed(revision.LogSkip), rules.PortCap.String()},
		[]string{"*.b.test 10.0.0.0/8 a.test b.test", "c.test", "10.96.0.0/12", "*.svc.test", "80-90, 443"})
	same(t, "drop", rules.DropEstablished, true)
	same(t, "configs", revision.Configs, map[string][]byte{"team.a": []byte("{not parsed")})
	place, _ := rules.Deny.MatchAddr(netip.MustParseAddr("10.1.1.1"))
	same(t, "place", place.String(), "deny.always:2")
	same(t, "counts", report.File(feed), FileReport{Key: feed, Feed: true, Addresses: 1, Names: 1})
	same(t, "warnings", len(report.Warnings), 6)
	mentions(t, report.Warnings, "deny.alway: ignored: not a known key", "deny.always.swp: ignored: named like", `"deny.always.\x1b"`)
}

func TestEncodingsKeepRulesAndLineNumbers(t *testing.T) {
	const text = "# note\n\n10.0.0.0/8\nbücher.test\n"
	crlf := strings.ReplaceAll(text, "\n", "\r\n")
	for name, saved := range map[string]string{
		"CRLF": crlf, "CR": strings.ReplaceAll(text, "\n", "\r"), "BOM": "\ufeff" + text, "no final end": strings.TrimSpace(text),
		"UTF-16LE":    utf16(t, crlf, utf.LittleEndian, utf.UseBOM),
		"UTF-16BE":    utf16(t, text, utf.BigEndian, utf.UseBOM),
		"gzip":        zipped(t, text[:9], 1) + zipped(t, text[9:], 1),
		"gzip UTF-16": zipped(t, utf16(t, text, utf.LittleEndian, utf.UseBOM), 1),
	} {
		revision, _ := mustParse(t, feed, saved)
		same(t, name, listed(revision.Overlay.Deny), "10.0.0.0/8 xn--bcher-kva.test")
		place, _ := revision.Overlay.Deny.MatchName("xn--bcher-kva.test")
		same(t, name, place.Number, 4)
	}
	whole := zipped(t, strings.Repeat(text, 100), 0)
	for saved, cause := range map[string]string{
		utf16(t, text, utf.LittleEndian, utf.IgnoreBOM):             "save it as UTF-8",
		utf16(t, text, utf.LittleEndian, utf.UseBOM) + "evil.tests": "mix encodings",
		whole[:len(whole)/2]: "damaged gzip",
		whole[:5]:            "damaged gzip",
	} {
		_, report := Parse(filesOf(KeyDeny, saved))
		mentions(t, report.Err(), cause)
	}
}

func TestDecodeText(t *testing.T) {
	for _, saved := range []string{`{"é"}`, "\ufeff" + `{"é"}`, utf16(t, `{"é"}`, utf.BigEndian, utf.UseBOM)} {
		text, err := DecodeText([]byte(saved))
		must(t, err)
		same(t, "text", string(text), `{"é"}`)
	}
	_, err := DecodeText([]byte("{\x00}\x00"))
	mentions(t, err, "byte order mark")
}

func TestFeedsSkipBadLines(t *testing.T) {
	revision, report := mustParse(t, feed, "a.test\n10.0.0.0/33\n0.0.0.0 b.test b/d\n192.0.2.1 c.test\nd.test\n"+
		"@@||x.test^\n||x.test^$image\nx.test##.ad\n|http://x.test\n||x*.test^\n")
	same(t, "rules", listed(revision.Overlay.Deny), "a.test b.test c.test d.test")
	same(t, "skipped", report.File(feed).Skipped, 7)
	mentions(t, report.Warnings, feed+":2: ", feed+":3: ", "5 line(s) (6, 7, 8, 9, 10) of adblock", "(4) give names a real address")

	_, report = Parse(filesOf(feed, "<html>\n<p>Not found</p>\na.test\n"))
	mentions(t, report.Err(), "more bad lines (2) than good (1)", feed+":1: ")
}

func TestDigestFollowsOnlyTheRules(t *testing.T) {
	digest := func(pairs ...string) string {
		revision, _ := mustParse(t, pairs...)
		return revision.Overlay.Digest
	}
	base := digest(feed, "a.test")
	same(t, "with other keys", digest(feed, "a.test", KeyAllow, "", KeyLogSkip, "b.test", "config.a.json", "{}", "README", "x"), base)
	same(t, "compressed", digest(feed, zipped(t, "a.test", 9)), base)
	digests := []string{
		base, digest(), digest(feed, "b.test"), digest(KeyDeny, "a.test"), digest(KeyAllow, "a.test"),
		digest(KeyPortCap, "1"), digest(KeyLeasable, "::1"), digest(KeyDropEstablished, "true"),
	}
	same(t, "distinct digests", len(slices.Compact(slices.Sorted(slices.Values(digests)))), len(digests))
}

func TestSizeLimits(t *testing.T) {
	huge := make([]byte, MaxFileSize+1)
	manyKeys := Files{}
	for i := range MaxKeys + 1 {
		manyKeys[fmt.Sprint(i)] = nil
	}
	for cause, files := range map[string]Files{
		"deny.always: the file is larger": {KeyDeny: huge},
		"MiB together":                    {KeyDeny: huge[1:], KeyAllow: huge[1:], feed: huge[:1]},
		"a config has at most":            {"config.a.json": huge[:MaxConfigSize+1]},
		"keys":                            manyKeys,
	} {
		_, report := Parse(files)
		mentions(t, report.Err(), cause)
	}
	longest := "a.test #" + strings.Repeat("-", MaxLineLength-8)
	_, report := Parse(filesOf(KeyDeny, "\r\n"+longest+"\r\n"+longest+"-\r\n"+longest))
	same(t, "errors", report.Errors, []Problem{{File: KeyDeny, Line: 3, Cause: errLineLength.Error()}})

	_, report = Parse(filesOf(KeyDeny, strings.Repeat("?\n", MaxProblems+5)))
	same(t, "listed and counted", []int{len(report.Errors), report.MoreErrors}, []int{MaxProblems, 5})
}

// The budgets are scaled down, since reaching the real ones under -race takes long.
func TestBudgetsStopTheParser(t *testing.T) {
	const plenty = 1 << 30
	data := []byte(zipped(t, strings.Repeat("a.test\n", 100_000), 1))
	for want, p := range map[error]*parser{
		errExpansion: {bytesLeft: 1000, linesLeft: plenty, entriesLeft: plenty},
		errLines:     {bytesLeft: plenty, linesLeft: 1000, entriesLeft: plenty},
		errEntries:   {bytesLeft: plenty, linesLeft: plenty, entriesLeft: 1000},
	} {
		p.buffer = make([]byte, splitterBuffer)
		f := fileParser{parser: p, kind: feedKey}
		mentions(t, f.scan(data, new(bytes.Buffer)), want.Error())
		same(t, "stopped early", p.exhausted() && f.number <= 1001, true)
	}
}

func FuzzParse(f *testing.F) {
	for line := range goodLines {
		f.Add([]byte(line + "\r\n80-90\r"))
	}
	f.Add([]byte(zipped(f, "a.test\n", 1)))
	f.Add([]byte(utf16(f, "a.test\n", utf.LittleEndian, utf.UseBOM)))
	f.Fuzz(func(t *testing.T, data []byte) {
		for _, key := range []string{KeyDeny, feed, KeyPortCap, KeyLeasable, KeyDropEstablished, KeyLogSkip} {
			revision, report := Parse(Files{key: data})
			same(t, "an overlay or errors", revision.Overlay == nil, len(report.Errors) > 0)
			for _, problem := range slices.Concat(report.Errors, report.Warnings) {
				if strings.ContainsFunc(problem.String(), unicode.IsControl) {
					t.Errorf("unsafe to print: %q", problem)
				}
			}
			if key != KeyDeny || revision.Overlay == nil {
				continue
			}
			want := listed(revision.Overlay.Deny)
			asFeed, _ := mustParse(t, feed, string(data))
			same(t, "as a feed", listed(asFeed.Overlay.Deny), want)
		}
	})
}
