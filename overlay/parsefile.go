package overlay

import (
	"bufio"
	"fmt"
	"io"

	"fastlet-egress/internal/policy"
)

// fileParser reads the lines of one file, within the limits that the embedded parser has left.
type fileParser struct {
	*parser
	kind   keyKind
	counts FileReport
	number int // of the current line
	lineState

	report Report
	list   policy.ListBuilder
	ports  []policy.PortRange
	on     bool // of a switch
}

// scan parses data, and writes the decompressed bytes to content for the digest. A feed
// that was only compressed again thus keeps its digest.
func (f *fileParser) scan(data []byte, content io.Writer) error {
	expanded, err := expand(data, &f.bytesLeft)
	if err != nil {
		return err
	}
	text, err := decode(io.TeeReader(expanded, content))
	if err != nil {
		return err
	}
	lines := bufio.NewScanner(text)
	lines.Buffer(f.buffer, len(f.buffer))
	lines.Split(new(lineSplitter).split)
	for lines.Scan() && lines.Err() == nil {
		f.number++
		f.parseLine(lines.Bytes())
		f.linesLeft--
		if f.linesLeft < 0 {
			return errLines
		}
		if f.entriesLeft < 0 {
			return errEntries
		}
	}
	return lines.Err()
}

func (f *fileParser) parseEntry(entry string) error {
	switch f.kind {
	case portCapKey:
		return f.parsePorts(entry)
	case switchKey:
		return f.parseSwitch(entry)
	case leasableKey:
		return f.parseLeasable(entry)
	default:
		return f.parseTargets(entry, &f.list)
	}
}

func (f *fileParser) parsePorts(entry string) error {
	ports, err := policy.ParsePortRange(entry)
	if err != nil {
		return err
	}
	f.ports = append(f.ports, ports)
	f.counts.Ports++
	f.entriesLeft--
	return nil
}

func (f *fileParser) parseLeasable(entry string) error {
	target, err := policy.ParseTarget(entry)
	if err != nil {
		return err
	}
	if target.IsName() {
		return fmt.Errorf("%s: only addresses, CIDRs and ranges belong here", policy.Quote(entry))
	}
	f.add(&f.list, target)
	return nil
}

func (f *fileParser) add(list *policy.ListBuilder, target policy.Target) {
	list.Add(target, f.counts.Key, f.number)
	f.entriesLeft--
	if target.IsName() {
		f.counts.Names++
	} else {
		f.counts.Addresses++
	}
}
