// Package lint reads rules and policies from files with the daemon's own
// parsers, and says what is wrong with them or unlikely to be meant.
package lint

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"fastlet-egress/internal/budget"
	"fastlet-egress/internal/policy"
	"fastlet-egress/overlay"
)

// Kind is what a path turned out to hold.
type Kind string

// The kinds.
const (
	Folder   Kind = "folder"
	RuleFile Kind = "file"
	Manifest Kind = "manifest"
	Policy   Kind = "policy"
	Config   Kind = "config"
)

// Stdin is the path that stands for standard input.
const Stdin = "-"

const (
	stdinName = "stdin"
	anyFeed   = overlay.KeyDeny + ".feed"
)

// Options say how to read a path.
type Options struct {
	Stdin io.Reader

	// As overrides the guess: a rules key, or one of Manifest, Policy and Config.
	As string

	// LikeDaemon accepts every rule file that the daemon loads, although check is stricter.
	LikeDaemon bool

	// OperatorRules holds the operator's rules that a policy or config is to run under. It may be nil.
	OperatorRules *Result

	// MemoryLimit is that of the container which is to load the rules. Zero skips the estimate.
	MemoryLimit budget.Bytes

	// Room is the memory that the check itself may use. Zero means no limit.
	Room budget.Bytes
}

// Result is what a check found.
type Result struct {
	Path     string    `json:"path"`
	Kind     Kind      `json:"kind"`
	Errors   []Problem `json:"errors"`
	Warnings []Problem `json:"warnings"`

	// Problems past overlay.MaxProblems are only counted.
	MoreErrors   int `json:"moreErrors,omitempty"`
	MoreWarnings int `json:"moreWarnings,omitempty"`

	Files    []FileCount   `json:"files,omitempty"`
	Policies []PolicyCount `json:"policies,omitempty"`
	Digest   string        `json:"digest,omitempty"` // as in egress_overlay_info
	Memory   *Memory       `json:"memory,omitempty"`

	// AuditDigest is set if the audit keys hold a rule. Digest leaves those keys out.
	AuditDigest string `json:"auditDigest,omitempty"`

	// These are set only if there is no error. Policy is that of a policy or a config.
	Overlay *policy.Overlay           `json:"-"`
	Configs map[string]*policy.Policy `json:"-"`
	Policy  *policy.Policy            `json:"-"`

	logSkip  policy.List
	flowLog  bool
	metadata metadata          // of a manifest's first ConfigMap
	shownAs  map[string]string // for a single file: the key that it is parsed as, and its own name
	blocks   map[string]block  // where a manifest has each key
}

// Problem is an error or a warning.
type Problem struct {
	File    string `json:"file,omitempty"`
	Line    int    `json:"line,omitempty"`
	Message string `json:"message"`

	// ManifestLine is where a manifest has that line of that key.
	ManifestLine int `json:"manifestLine,omitempty"`
}

// FileCount says what one rule file holds.
type FileCount struct {
	File      string `json:"file"`
	Addresses int    `json:"addresses"`
	Names     int    `json:"names"`
	Ports     int    `json:"ports"`
	Skipped   int    `json:"skipped"`
}

// PolicyCount says what one policy holds.
type PolicyCount struct {
	File    string        `json:"file"`
	Dialect string        `json:"dialect"`
	Default policy.Action `json:"default"`
	Rules   int           `json:"rules"`
}

// Check reads a path. It returns an error only if the path cannot be read, or is too large for Options.Room.
// Problems with the content are in the Result.
func Check(path string, opts Options) (*Result, error) {
	r := &Result{Path: path, Errors: []Problem{}, Warnings: []Problem{}, shownAs: map[string]string{}, blocks: map[string]block{}}
	if info, err := os.Stat(path); path != Stdin && err == nil && info.IsDir() {
		if opts.As != "" {
			return nil, fmt.Errorf("%s is a folder, and --as is for a file", path)
		}
		if err := opts.checkFits(folderSize(path)); err != nil {
			return nil, err
		}
		files, err := overlay.ReadDir(path)
		if err != nil {
			return nil, err
		}
		r.Kind = Folder
		return r, r.checkRules(files, opts)
	}
	data, err := Read(path, opts)
	if err != nil {
		return nil, err
	}
	return r, r.checkFile(data, opts)
}

// Read reads a file or standard input. It also takes a pipe, which is what a shell's <(...) is.
func Read(path string, opts Options) ([]byte, error) {
	from := opts.Stdin
	if path != Stdin {
		file, err := os.Open(path)
		if err != nil {
			return nil, err
		}
		defer file.Close()
		from = file
	}
	data, err := io.ReadAll(io.LimitReader(from, opts.readLimit()+1))
	switch {
	case err != nil:
		return nil, err
	case len(data) > overlay.MaxFileSize:
		return nil, fmt.Errorf("%s: the file is larger than %d MiB", path, overlay.MaxFileSize>>20)
	}
	return data, opts.checkFits(budget.Bytes(len(data)))
}

func (r *Result) name() string {
	if r.Path == Stdin {
		return stdinName
	}
	return filepath.Base(r.Path)
}

func (r *Result) checkFile(data []byte, opts Options) error {
	as := cmp.Or(opts.As, guess(r.name(), data))
	switch id, isConfig := configID(as); {
	case as == string(Manifest):
		r.Kind = Manifest
		if files := r.readManifest(data); len(files) > 0 {
			return r.checkRules(files, opts)
		}
	case as == string(Policy):
		r.Kind = Policy
		r.checkPolicy(data, opts.OperatorRules)
	case as == string(Config) || isConfig:
		r.Kind = Config
		r.Policy = r.checkConfig(r.name(), id, data)
		if r.Policy != nil {
			r.describePolicy(r.name(), r.Policy, opts.OperatorRules, nil)
		}
	case overlay.IsKey(as):
		r.Kind, r.shownAs[as] = RuleFile, r.name()
		if opts.As == "" && as == anyFeed && r.name() != anyFeed {
			r.warn(as, 0, "checked as a feed, which egress reads under a name such as %s; --as names another key", anyFeed)
		}
		return r.checkRules(overlay.Files{as: data}, opts)
	default:
		return fmt.Errorf("--as: %s: want policy, config, manifest, or a key such as deny.always or deny.always.feed", policy.Quote(as))
	}
	return nil
}

var (
	manifestField = regexp.MustCompile(`(?m)(^|[{,])\s*["']?(apiVersion|kind)["']?\s*:`)
	configField   = regexp.MustCompile(`(?i)"network_policy"\s*:`)
)

// guess picks a value for --as: by the file's name if that is a key, and otherwise by
// its content and extension.
func guess(name string, data []byte) string {
	const enough = 256 << 10
	head, _ := overlay.DecodeText(data[:min(len(data), enough)]) // the real parse reports any error
	extension := strings.ToLower(filepath.Ext(name))
	isJSON := bytes.HasPrefix(bytes.TrimSpace(head), []byte("{")) || extension == ".json"
	switch {
	case overlay.IsKey(name):
		return name
	case isJSON && configField.Match(head):
		return string(Config)
	case manifestField.Match(head), extension == ".yaml", extension == ".yml":
		return string(Manifest)
	case isJSON:
		return string(Policy)
	case name == stdinName:
		return overlay.KeyDeny
	}
	return anyFeed
}

func configID(key string) (id string, ok bool) {
	id, ok = strings.CutPrefix(key, "config.")
	if !ok || !overlay.IsKey(key) {
		return "", false
	}
	return strings.TrimSuffix(id, ".json"), true
}

func (r *Result) checkRules(files overlay.Files, opts Options) error {
	if err := opts.checkFits(textSize(files)); err != nil {
		return err
	}
	r.parseRules(files, opts)
	return nil
}

func (r *Result) parseRules(files overlay.Files, opts Options) {
	revision, report := overlay.Parse(files)
	for _, p := range report.Errors {
		r.fail(p.File, p.Line, "%s", p.Cause)
	}
	for _, p := range report.Warnings {
		if p.FailsCheck && !opts.LikeDaemon {
			r.fail(p.File, p.Line, "%s", p.Cause)
		} else {
			r.warn(p.File, p.Line, "%s", p.Cause)
		}
	}
	r.MoreErrors += report.MoreErrors
	r.MoreWarnings += report.MoreWarnings

	configs := map[string]*policy.Policy{}
	for _, key := range slices.Sorted(maps.Keys(files)) {
		if id, ok := configID(key); ok && !strings.Contains(key, "@") {
			configs[id] = r.checkConfig(key, id, files[key])
		}
	}
	if len(r.Errors) == 0 && opts.MemoryLimit > 0 {
		r.checkMemory(revision.Need(), opts.MemoryLimit)
	}
	if len(r.Errors) > 0 {
		return
	}
	r.Overlay, r.Configs, r.logSkip, r.flowLog = revision.Overlay, configs, revision.LogSkip, revision.FlowLog
	if r.Kind != RuleFile {
		r.Digest, r.AuditDigest = revision.Overlay.Digest, revision.Overlay.AuditDigest
	}
	for _, f := range report.Files {
		r.Files = append(r.Files, FileCount{cmp.Or(r.shownAs[f.Key], f.Key), f.Addresses, f.Names, f.Ports, f.Skipped})
	}
	r.adviseOnRules()
	r.adviseOnAudit(report.Files)
	r.adviseOnFeeds(report.Files)
	for _, id := range slices.Sorted(maps.Keys(configs)) {
		r.describePolicy("config."+id+".json", configs[id], r, nil)
	}
}

func (r *Result) problem(key string, line int, format string, args []any) Problem {
	return Problem{cmp.Or(r.shownAs[key], key), line, fmt.Sprintf(format, args...), r.blocks[key].lineOf(line)}
}

func (r *Result) fail(key string, line int, format string, args ...any) {
	if len(r.Errors) == overlay.MaxProblems {
		r.MoreErrors++
		return
	}
	r.Errors = append(r.Errors, r.problem(key, line, format, args))
}

func (r *Result) warn(key string, line int, format string, args ...any) {
	if len(r.Warnings) == overlay.MaxProblems {
		r.MoreWarnings++
		return
	}
	r.Warnings = append(r.Warnings, r.problem(key, line, format, args))
}

// Locate writes a problem as "deny.always:12: message", after the manifest's own place if there is one.
func (r *Result) Locate(p Problem) string {
	text := overlay.Problem{File: p.File, Line: p.Line, Cause: p.Message}.String()
	if p.ManifestLine > 0 {
		return fmt.Sprintf("%s:%d: %s", r.name(), p.ManifestLine, text)
	}
	return text
}

// MarshalJSON adds "ok", which is what most scripts want.
func (r *Result) MarshalJSON() ([]byte, error) {
	type plain Result
	return json.Marshal(struct {
		OK bool `json:"ok"`
		*plain
	}{len(r.Errors) == 0, (*plain)(r)})
}
