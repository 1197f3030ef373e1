package overlay

import (
	"bufio"
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"strconv"
	"strings"

	"fastlet-egress/internal/policy"
)

// A record is a revision's known files in one piece, readable with a pager:
//
//	fastlet-egress rules 1
//	KEY SIZE, a newline, SIZE bytes and a newline, for each key
//	sha256 HEX, of all that went before
//
// It holds the files and not the parsed rules, so places keep their line numbers.
const (
	recordMagic   = "fastlet-egress rules "
	recordVersion = "1"
	trailerFormat = "sha256 %x\n"
	trailerSize   = len("sha256 \n") + 2*sha256.Size
	maxRecordSize = MaxTotalSize + 2<<20 // with MaxKeys headings
)

func writeRecord(to io.Writer, files Files) error {
	hash := sha256.New()
	body := bufio.NewWriter(io.MultiWriter(to, hash))
	fmt.Fprintln(body, recordMagic+recordVersion)
	for _, key := range files.known() {
		fmt.Fprintln(body, key, len(files[key]))
		if _, err := body.Write(files[key]); err != nil {
			return err
		}
		fmt.Fprintln(body)
	}
	if err := body.Flush(); err != nil {
		return err
	}
	_, err := fmt.Fprintf(to, trailerFormat, hash.Sum(nil))
	return err
}

// parseRecord returns files that share the memory of record.
func parseRecord(record []byte) (Files, error) {
	body := record[:max(0, len(record)-trailerSize)]
	heading, rest, _ := bytes.Cut(body, []byte("\n"))
	version, isRecord := bytes.CutPrefix(heading, []byte(recordMagic))
	switch {
	case !isRecord:
		return nil, errors.New("not a stored revision")
	case string(version) != recordVersion:
		return nil, fmt.Errorf("format version %s is not supported", policy.Quote(string(version)))
	case string(record[len(body):]) != fmt.Sprintf(trailerFormat, sha256.Sum256(body)):
		return nil, errors.New("damaged: the checksum does not match")
	}
	files := Files{}
	for len(rest) > 0 {
		heading, rest, _ = bytes.Cut(rest, []byte("\n"))
		key, sizeText, _ := strings.Cut(string(heading), " ")
		size, err := strconv.Atoi(sizeText)
		if err != nil || size < 0 || size >= len(rest) || !IsKey(key) {
			return nil, fmt.Errorf("damaged at %s", policy.Quote(string(heading)))
		}
		files[key], rest = rest[:size:size], rest[size+1:]
	}
	return files, nil
}
