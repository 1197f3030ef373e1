package overlay

import (
	"bytes"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"io"
	"slices"

	"fastlet-egress/internal/budget"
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
	return newParser(Revision{}, &charge{}).parse(files, files.sums())
}

// parser reads one revision, key by key.
type parser struct {
	earlier map[string]*parsedKey // of the revision in force
	memory  *charge
	pause   func()      // see Config.Pause
	added   budget.Cost // by the keys so far that are not among the earlier ones
	full    bool        // the revision does not fit in memory, and is only being measured

	bytesLeft, linesLeft, entriesLeft int
	buffer                            []byte
}

// parsedKey is what one key means. It is immutable, and revisions share it while the key stays the same.
type parsedKey struct {
	name    string
	kind    keyKind
	stored  checksum // of the file's bytes
	content checksum // of the bytes with gzip expanded

	list   policy.List
	ports  policy.Ports
	on     bool // of a switch
	config []byte

	report                Report
	bytes, lines, entries int // what it has used of the limits on a revision
	cost                  budget.Cost
}

func newParser(earlier Revision, memory *charge) *parser {
	p := &parser{earlier: map[string]*parsedKey{}, memory: memory, pause: noPause, bytesLeft: MaxTotalSize, linesLeft: MaxLines, entriesLeft: MaxEntries}
	for _, key := range earlier.keys {
		p.earlier[key.name] = key
	}
	return p
}

func noPause() {}

func (p *parser) exhausted() bool { return p.bytesLeft < 0 || p.linesLeft < 0 || p.entriesLeft < 0 }

func (p *parser) parse(files Files, sums fileSums) (Revision, Report) {
	report := checkSizes(files)
	if len(report.Errors) > 0 {
		return Revision{}, report
	}
	for _, warning := range files.ignoredKeys() {
		report.warn(warning)
	}
	var keys []*parsedKey
	for _, name := range files.known() {
		if p.exhausted() {
			break
		}
		if name != plainKey(name) && !kindOf(name).addsUp() {
			report.fail(Problem{File: name, Cause: "an earlier ConfigMap has this key too, and only lists of targets add up"})
			continue
		}
		key := p.parseKey(name, files[name], sums[name])
		report.include(key.report)
		keys = append(keys, key)
	}
	if len(report.Errors) > 0 || p.full {
		return Revision{}, report
	}
	return assemble(keys, files.size()), report
}

func checkSizes(files Files) (report Report) {
	if len(files) > MaxKeys {
		report.fail(Problem{Cause: errKeys.Error()})
		return report
	}
	for _, key := range files.known() {
		if size := len(files[key]); size > MaxFileSize {
			report.fail(Problem{File: key, Cause: errFileSize.Error()})
		} else if size > MaxConfigSize && kindOf(key) == configKey {
			report.fail(Problem{File: key, Cause: fmt.Sprintf("a config has at most %d MiB", MaxConfigSize>>20)})
		}
	}
	if files.size() > MaxTotalSize {
		report.fail(Problem{Cause: errTotalSize.Error()})
	}
	return report
}

// include adds the report on one key.
func (r *Report) include(key Report) {
	r.Files = append(r.Files, key.Files...)
	for _, problem := range key.Errors {
		r.fail(problem)
	}
	for _, problem := range key.Warnings {
		r.warn(problem)
	}
	r.MoreErrors += key.MoreErrors
	r.MoreWarnings += key.MoreWarnings
}

func (p *parser) parseKey(name string, data []byte, stored checksum) *parsedKey {
	earlier := p.earlier[name]
	if earlier != nil && earlier.stored == stored && p.spend(earlier) {
		return earlier
	}
	key := &parsedKey{name: name, kind: kindOf(name), stored: stored, content: stored}
	if key.kind != configKey {
		p.parseFile(key, data)
	} else {
		key.cost = configCost(len(data))
		if p.reserve(key.cost.Heap) {
			key.config = bytes.Clone(data)
		}
	}
	if earlier != nil && earlier.content == key.content && len(key.report.Errors) == 0 { // it was only compressed again
		*key = *earlier
		key.stored = stored
		return key
	}
	p.added = p.added.Plus(key.cost)
	p.reserve(0)
	return key
}

// spend counts an unchanged key against the limits. If it does not fit, parsing it again names the limit.
func (p *parser) spend(key *parsedKey) bool {
	if key.bytes > p.bytesLeft || key.lines > p.linesLeft || key.entries > p.entriesLeft {
		return false
	}
	p.bytesLeft -= key.bytes
	p.linesLeft -= key.lines
	p.entriesLeft -= key.entries
	return true
}

// reserve charges for the keys so far and for the one that is being read. It reports whether the revision still fits.
func (p *parser) reserve(reading budget.Bytes) bool {
	fits := p.memory.reserveKeys(p.added, reading)
	p.full = p.full || !fits
	return !p.full
}

func (p *parser) parseFile(key *parsedKey, data []byte) {
	if p.buffer == nil {
		p.buffer = make([]byte, splitterBuffer)
	}
	before := *p
	f := &fileParser{parser: p, kind: key.kind, counts: FileReport{Key: key.name, Feed: key.kind == feedKey}}
	content := sha256.New()
	if err := f.scan(data, io.MultiWriter(content, growthMeter{f})); err != nil {
		f.report.fail(Problem{File: key.name, Cause: err.Error()})
	} else {
		f.summarize()
	}
	f.report.Files = []FileReport{f.counts}

	f.reserveGrowth()
	size := f.list.Size()
	if !p.full {
		key.list = f.list.ListWithPauses(p.pause)
		size = key.list.Size()
	}
	key.ports, key.on, key.report = policy.MergePorts(f.ports...), f.on, f.report
	key.content = checksum(content.Sum(nil))
	key.bytes, key.lines, key.entries = before.bytesLeft-p.bytesLeft, before.linesLeft-p.linesLeft, before.entriesLeft-p.entriesLeft
	key.cost = listCost(key, size).Plus(reportCost(key.report))
}

// growthMeter sees each block of a file just before the block is parsed, and charges for the list so far.
type growthMeter struct{ *fileParser }

func (m growthMeter) Write(block []byte) (int, error) {
	m.pause()
	m.reserveGrowth()
	return len(block), nil
}

func (f *fileParser) reserveGrowth() {
	if !f.reserve(buildCost(f.list.Size())) {
		f.list.CountOnly()
	}
}

// assemble makes a revision of keys that have no errors.
func assemble(keys []*parsedKey, fileBytes int) Revision {
	r := Revision{Overlay: &policy.Overlay{}, Configs: map[string][]byte{}, keys: keys, fileBytes: budget.Bytes(fileBytes)}
	o := r.Overlay
	lists := map[keyKind]*policy.List{denyKey: &o.Deny, feedKey: &o.Deny, allowKey: &o.Allow, leasableKey: &o.Leasable, logSkipKey: &r.LogSkip}
	switches := map[string]*bool{KeyDropEstablished: &o.DropEstablished, KeyKeepLeases: &o.KeepLeases, KeyDenyAction: &o.Reject, KeyFlowLog: &r.FlowLog}
	var enforced, audited []*parsedKey
	for _, key := range keys {
		if IsAudit(key.name) {
			audited = append(audited, key)
			continue
		}
		if key.name != KeyFlowLog {
			enforced = append(enforced, key)
		}
		switch key.kind {
		case configKey:
			r.Configs[configID(key.name)] = key.config
		case portCapKey:
			o.PortCap = key.ports
		case switchKey:
			*switches[key.name] = key.on
		default:
			*lists[key.kind] = policy.JoinLists(*lists[key.kind], key.list)
		}
	}
	o.Digest = digest(enforced, denyKey, feedKey, allowKey, portCapKey, leasableKey, switchKey)
	o.LeaseDigest = digest(enforced, denyKey, allowKey, portCapKey)
	o.Audit = withAudited(*o, audited)
	if o.Audit != nil {
		o.AuditDigest = digest(audited, denyKey, feedKey, portCapKey)
	}
	r.identity = digest(keys, denyKey, feedKey, allowKey, portCapKey, leasableKey, switchKey, logSkipKey, configKey)
	return r
}

// withAudited returns the overlay that moving the audit keys' lines to the keys that they
// stand in for would give, or nil if they have none.
func withAudited(o policy.Overlay, audited []*parsedKey) *policy.Overlay {
	differs := false
	for _, key := range audited {
		if len(key.ports) > 0 {
			o.PortCap, differs = key.ports, true
		}
		if key.list.Len() > 0 {
			o.Deny, differs = policy.JoinLists(o.Deny, key.list), true
		}
	}
	if !differs {
		return nil
	}
	return &o
}

// digest identifies the keys of some kinds. Stored state and the verify script rely on this very formula.
func digest(keys []*parsedKey, kinds ...keyKind) string {
	hash := sha256.New()
	for _, key := range keys {
		// An empty rule file is the same revision as a missing one.
		if slices.Contains(kinds, key.kind) && (key.lines > 0 || key.kind == configKey) {
			fmt.Fprintf(hash, "%s %x\n", key.name, key.content[:])
		}
	}
	return hex.EncodeToString(hash.Sum(nil))
}
