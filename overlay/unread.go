package overlay

import (
	"bytes"
	"fmt"
	"regexp"
	"strings"
)

// skipReason describes lines that are skipped with a warning in any list of targets.
// Unlike a bad line, such a line never refuses a revision.
type skipReason string

func (s skipReason) Error() string { return string(s) }

const (
	skipAdblock       skipReason = "adblock syntax that names no whole domain"
	skipRegexp        skipReason = "regular expressions, which are not read and match nothing; " + convertRegexp
	skipException     skipReason = "exceptions, which are not applied: what another line denies stays denied"
	skipRPZTrigger    skipReason = "RPZ rules about name servers or clients, which a firewall for destinations cannot apply"
	skipZoneDirective skipReason = "$INCLUDE or $GENERATE, which are not read; expand the zone with named-compilezone"
	skipJSON          skipReason = "JSON, which is not read; " + convertJSON
	skipTable         skipReason = "a table, which is not read; cut out its column of targets, as with cut -d'|' -f2"

	convertRegexp = `write "a.example", ".a.example" for a domain and all below it, or "ads*.a.example"`
	convertJSON   = `print its targets one a line, as with jq -r '.. | .cidr? // empty'`
)

// whyNotAdblock names the form of a line that has adblock's special characters and is no rule.
func whyNotAdblock(entry string) skipReason {
	switch {
	case strings.HasPrefix(entry, "{") || strings.HasPrefix(entry, "[{") || strings.HasPrefix(entry, `["`) || strings.HasPrefix(entry, `"`):
		return skipJSON
	case strings.HasPrefix(entry, "| ") || strings.HasPrefix(entry, "|-"):
		return skipTable
	case strings.HasPrefix(entry, "|") || strings.HasPrefix(entry, "@@") || strings.Contains(entry, "##"):
		return skipAdblock
	case strings.HasPrefix(entry, "^") || strings.HasSuffix(entry, "$") || strings.HasSuffix(entry, "$/") ||
		strings.Contains(entry, `\.`) || strings.HasPrefix(entry, "/^") || strings.HasPrefix(entry, "(^"):
		return skipRegexp
	}
	return skipAdblock
}

// unreadForms are the common forms of list that are not read, in the order in which a bad
// line is compared with them. They have no fixed meaning: a CSV file may have the target in
// any column, and 010 is ten to one program and eight to another.
var unreadForms = []struct {
	line   *regexp.Regexp
	advice string
}{
	{
		regexp.MustCompile(`\x1b\[[0-9;]*m`),
		"it has a terminal's colour codes; make the list again with colour turned off, as with grep --color=never",
	},
	{
		regexp.MustCompile(`^(\{|\[\s*($|[{"])|[\]}],?$|"[^"]*"\s*(:|,$))`),
		"this is JSON, which is not read; " + convertJSON,
	},
	{
		regexp.MustCompile(`^(0\d+\.\d+\.\d+\.\d+|\d+\.0\d+\.\d+\.\d+|\d+\.\d+\.0\d+\.\d+|\d+\.\d+\.\d+\.0\d+)($|[^\w.])`),
		`its octets are padded with zeros, which some programs read as octal; remove the zeros, as with sed -E 's/(^|[^0-9])0+([0-9])/\1\2/g'`,
	},
	{
		regexp.MustCompile(`^/.+/$|^\.[*+]|^\(|\\[.dw]|[\])][*+?]|\[\w-\w`),
		"this is a regular expression, which is not read; " + convertRegexp,
	},
	{
		regexp.MustCompile(`^[^\s,]*\s?,`),
		"this is CSV, which is not read; cut out its column of targets, as with cut -d, -f1",
	},
	{
		regexp.MustCompile(`^[^\s;]+;`),
		`this is CSV with semicolons, which is not read; cut out its column of targets, as with cut -d';' -f1, or put a space before a ";" that starts a comment`,
	},
	{
		regexp.MustCompile(`^"[^"]*"$`),
		`it is quoted, as in CSV or JSON, which are not read; remove the quotes, as with tr -d '"'`,
	},
	{
		regexp.MustCompile(`^- +\S+$`),
		"this is an item of a YAML or Markdown list, which is not read; remove the dashes, as with sed 's/^ *- *//'",
	},
	{
		regexp.MustCompile(`^\S+(\t|  +| \| )\s*\S|^\S+ \d+($| )`),
		`this is a row of a table, which is not read; cut out its column of targets, as with awk '{print $1}', or write "#" before a comment`,
	},
}

// adviceOnForm says which unread form a bad line has, and how to convert it. It is empty
// for a line that has none of them.
func adviceOnForm(entry string) string {
	const enough = 512
	entry = entry[:min(len(entry), enough)]
	for _, form := range unreadForms {
		if form.line.MatchString(entry) {
			return form.advice
		}
	}
	return ""
}

var unreadArchives = []struct{ magic, name, unpack string }{
	{"\x28\xb5\x2f\xfd", "zstd", "zstd -d"},
	{"\xfd7zXZ\x00", "xz", "xz -d"},
	{"PK\x03\x04", "zip", "unzip"},
	{"7z\xbc\xaf\x27\x1c", "7z", "7z x"},
}

// checkNotArchive names a compressed format that is not read.
func checkNotArchive(data []byte) error {
	const remedy = "only gzip is read, so unpack it with %s, and gzip the list if it is large"
	for _, archive := range unreadArchives {
		if bytes.HasPrefix(data, []byte(archive.magic)) {
			return fmt.Errorf("this is a %s file; "+remedy, archive.name, archive.unpack)
		}
	}
	if bytes.HasPrefix(data, []byte("BZh")) && bytes.HasPrefix(data[min(len(data), 4):], []byte("1AY&SY")) {
		return fmt.Errorf("this is a bzip2 file; "+remedy, "bzip2 -d")
	}
	return nil
}
