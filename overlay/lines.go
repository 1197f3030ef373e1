package overlay

import "errors"

// lineState is what a fileParser remembers about the lines that it has read.
type lineState struct {
	line targetLine

	good                   int
	bad, adblock, mappings tally
	firstBad               []Problem // a feed's first bad lines; summarize makes them warnings or errors
}

func (f *fileParser) parseLine(line []byte) {
	err := errLineLength
	if len(line) <= MaxLineLength {
		entry := entryOf(line)
		if len(entry) == 0 {
			return
		}
		err = f.parseEntry(string(entry))
	}
	if err == nil {
		f.good++
		return
	}
	f.entriesLeft--
	switch {
	case errors.Is(err, errAdblockSyntax):
		f.adblock.add(f.number)
	case f.kind != feedKey:
		f.report.fail(Problem{f.counts.Key, f.number, err.Error()})
	default:
		if f.bad.add(f.number); f.bad.count <= tallyShown {
			f.firstBad = append(f.firstBad, Problem{f.counts.Key, f.number, err.Error()})
		}
	}
}
