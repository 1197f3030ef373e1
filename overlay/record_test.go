package overlay

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"os"
	"slices"
	"testing"
)

func fixture(t testing.TB) []byte {
	record, err := os.ReadFile("testdata/overlay.v1")
	must(t, err)
	return record
}

func TestRecordVersion1(t *testing.T) {
	want := filesOf(KeyAllow, "", "config.team.json", "{}", KeyDeny, "# cluster\n10.0.0.0/8\n", KeyPortCap, "443")
	files, err := parseRecord(fixture(t))
	must(t, err)
	same(t, "files", files, want)

	var written bytes.Buffer
	must(t, writeRecord(&written, want))
	same(t, "record", written.String(), string(fixture(t)))

	_, err = parseRecord(bytes.Replace(fixture(t), []byte("rules 1"), []byte("rules 2"), 1))
	mentions(t, err, `version "2"`)
}

func TestAnyDamageToARecordShows(t *testing.T) {
	record := fixture(t)
	for at := range record {
		flipped := bytes.Clone(record)
		flipped[at] ^= 1
		for _, damaged := range [][]byte{flipped, record[:at]} {
			if _, err := parseRecord(damaged); err == nil {
				t.Fatalf("accepted %q", damaged)
			}
		}
	}
}

func FuzzRecord(f *testing.F) {
	record := fixture(f)
	f.Add(record[:len(record)-trailerSize])
	f.Fuzz(func(t *testing.T, body []byte) {
		// With a right checksum, so that the fuzzer gets past it.
		files, err := parseRecord(fmt.Appendf(slices.Clip(body), trailerFormat, sha256.Sum256(body)))
		if err != nil {
			return
		}
		var written bytes.Buffer
		must(t, writeRecord(&written, files))
		again, err := parseRecord(written.Bytes())
		must(t, err)
		same(t, "files", again, files)
	})
}
