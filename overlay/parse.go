package overlay

import (
	"bytes"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"hash"

	"fastlet-egress/internal/policy"
)

var (
	errKeys      = fmt.Errorf("there are more than %d keys", MaxKeys)
	errFileSize  = fmt.Errorf("the file is larger than %d MiB", MaxFileSize>>20)
	errTotalSize = fmt.Errorf("the files are larger than %d MiB together", MaxTotalSize>>20)
	errLines     = fmt.Errorf("the files hold more than %d lines together", MaxLines)
	errEntries   = fmt.Errorf("the files hold more than %d entries together", MaxEntries)
)

// Parse reads one revision. If the report has errors, the Revision is the zero
// value. The Revision keeps no reference to files.
func Parse(files Files) (Revision, Report) {
	p := parser{
		bytesLeft: MaxTotalSize, linesLeft: MaxLines, entriesLeft: MaxEntries,
		configs: map[string][]byte{}, rulesHash: sha256.New(), othersHash: sha256.New(),
		leaseHash: sha256.New(), switches: map[string]bool{},
	}
	if p.checkSizes(files); len(p.report.Errors) > 0 {
		return Revision{}, p.report
	}
	for _, warning := range files.ignoredKeys() {
		p.report.warn(warning)
	}
	p.buffer = make([]byte, splitterBuffer)
	for _, key := range files.known() {
		if p.exhausted() {
			break
		}
		switch kind := kindOf(key); {
		case key != plainKey(key) && !kind.addsUp():
			p.report.fail(Problem{File: key, Cause: "an earlier ConfigMap has this key too, and only lists of targets add up"})
		case kind == configKey:
			p.keepConfig(key, files[key])
		default:
			p.parseFile(key, files[key])
		}
	}
	if len(p.report.Errors) > 0 {
		return Revision{}, p.report
	}
	return p.revision(), p.report
}

// parser gathers one revision.
type parser struct {
	deny, allow, leasable, logSkip policy.ListBuilder
	ports                          []policy.PortRange
	switches                       map[string]bool
	configs                        map[string][]byte

	report                            Report
	rulesHash, leaseHash, othersHash  hash.Hash
	bytesLeft, linesLeft, entriesLeft int
	buffer                            []byte
}

func (p *parser) exhausted() bool { return p.bytesLeft < 0 || p.linesLeft < 0 || p.entriesLeft < 0 }

func (p *parser) checkSizes(files Files) {
	if len(files) > MaxKeys {
		p.report.fail(Problem{Cause: errKeys.Error()})
		return
	}
	total := 0
	for _, key := range files.known() {
		size := len(files[key])
		total += size
		if size > MaxFileSize {
			p.report.fail(Problem{File: key, Cause: errFileSize.Error()})
		} else if size > MaxConfigSize && kindOf(key) == configKey {
			p.report.fail(Problem{File: key, Cause: fmt.Sprintf("a config has at most %d MiB", MaxConfigSize>>20)})
		}
	}
	if total > MaxTotalSize {
		p.report.fail(Problem{Cause: errTotalSize.Error()})
	}
}

func (p *parser) keepConfig(key string, data []byte) {
	p.configs[configID(key)] = bytes.Clone(data)
	fmt.Fprintf(p.othersHash, "%s %x\n", key, sha256.Sum256(data))
}

func (p *parser) revision() Revision {
	digest := p.rulesHash.Sum(nil)
	p.othersHash.Write(digest)
	return Revision{
		Overlay: &policy.Overlay{
			Deny:            p.deny.List(),
			Allow:           p.allow.List(),
			Leasable:        p.leasable.List(),
			PortCap:         policy.MergePorts(p.ports...),
			DropEstablished: p.switches[KeyDropEstablished],
			KeepLeases:      p.switches[KeyKeepLeases],
			Reject:          p.switches[KeyDenyAction],
			LeaseDigest:     hex.EncodeToString(p.leaseHash.Sum(nil)),
			Digest:          hex.EncodeToString(digest),
		},
		LogSkip:  p.logSkip.List(),
		Configs:  p.configs,
		identity: checksum(p.othersHash.Sum(nil)),
	}
}

func (p *parser) parseFile(key string, data []byte) {
	kind := kindOf(key)
	f := fileParser{parser: p, kind: kind, counts: FileReport{Key: key, Feed: kind == feedKey}}
	content := sha256.New()
	if err := f.scan(data, content); err != nil {
		p.report.fail(Problem{File: key, Cause: err.Error()})
	} else {
		f.summarize()
	}
	p.report.Files = append(p.report.Files, f.counts)

	// An empty file is the same revision as a missing one.
	if f.number > 0 {
		into := p.rulesHash
		if kind == logSkipKey {
			into = p.othersHash
		}
		fmt.Fprintf(into, "%s %x\n", key, content.Sum(nil))
		if kind == denyKey || kind == allowKey || kind == portCapKey {
			fmt.Fprintf(p.leaseHash, "%s %x\n", key, content.Sum(nil))
		}
	}
}
