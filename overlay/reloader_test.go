package overlay

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/testutil"
	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
	"go.uber.org/zap/zaptest/observer"
)

type fakeSource struct {
	files Files
	err   error
}

func (s *fakeSource) Read(context.Context, Reserve) (Files, error) { return s.files, s.err }
func (s *fakeSource) Locate(key string) string                     { return "/rules/" + key }

func (s *fakeSource) Watch(ctx context.Context, changed func()) {
	changed()
	<-ctx.Done()
}

// rig drives a Reloader one reload at a time.
type rig struct {
	*Reloader
	t        *testing.T
	fake     *fakeSource
	logs     *observer.ObservedLogs
	applied  []Revision // the first one included
	applying func() error
}

func open(t *testing.T, stateDir string, pairs ...string) (*rig, error) {
	return openWith(t, Config{StateDir: stateDir}, pairs...)
}

// openWith publishes the pairs, unless config has a source of its own.
func openWith(t *testing.T, config Config, pairs ...string) (*rig, error) {
	core, logs := observer.New(zap.InfoLevel)
	r := &rig{t: t, fake: &fakeSource{files: filesOf(pairs...)}, logs: logs, applying: func() error { return nil }}
	if config.Source == nil {
		config.Source = r.fake
	}
	reloader, first, err := Open(t.Context(), config, zap.New(core), prometheus.NewRegistry())
	r.Reloader, r.applied = reloader, []Revision{first}
	return r, err
}

func start(t *testing.T, stateDir string, pairs ...string) *rig {
	t.Helper()
	r, err := open(t, stateDir, pairs...)
	must(t, err)
	r.commit()
	return r
}

func (r *rig) apply(_ context.Context, revision Revision) error {
	err := r.applying()
	if err == nil {
		r.applied = append(r.applied, revision)
	}
	return err
}

func (r *rig) edit(pairs ...string) (settled bool) {
	r.fake.files = filesOf(pairs...)
	return r.reload(r.t.Context(), r.apply)
}

func (r *rig) denied() string         { return listed(r.applied[len(r.applied)-1].Overlay.Deny) }
func (r *rig) failing() bool          { return testutil.ToFloat64(r.metrics.failing) == 1 }
func (r *rig) logged(text string) int { return r.logs.FilterMessageSnippet(text).Len() }

// afterKill returns what a start on a bad revision would deny if the process died now.
func afterKill(t *testing.T, stateDir string) string {
	t.Helper()
	r, err := open(t, stateDir, KeyDeny, "bad/line")
	if err != nil {
		mentions(t, err, "deny.always:1")
		return "exit"
	}
	same(t, "failing", r.failing(), true)
	return r.denied()
}

func TestLoadsAreLoggedAndMeasured(t *testing.T) {
	r := start(t, "", KeyDeny, "a.test\nb.test", KeyPortCap, "443")
	r.edit(KeyDeny, "a.test", KeyPortCap, "443", feed, "b.test\nc.test\n?")
	for text, want := range map[string]int{
		"2 always-deny rule(s) from /rules/deny.always.feed": 1,
		"1 always-deny rule(s) from /rules/deny.always":      1,
		"0 always-allow rule(s) from /rules/allow.always":    2,
		"loaded port floor from /rules/reachable.ports.cap":  2,
		"deny.always.feed:3":                                 1,
	} {
		same(t, text, r.logged(text), want)
	}
	m := r.metrics
	same(t, "digests shown", testutil.CollectAndCount(m.info), 1)
	same(t, "digest, reloads, feed entries, skipped", []float64{
		testutil.ToFloat64(m.info.WithLabelValues(r.applied[1].Overlay.Digest)),
		testutil.ToFloat64(m.reloads.WithLabelValues(resultApplied)),
		testutil.ToFloat64(m.entries.WithLabelValues("feeds")), testutil.ToFloat64(m.skipped),
	}, []float64{1, 1, 2, 1})
}

func TestUnchangedContentIsNoReload(t *testing.T) {
	r := start(t, "", feed, "a.test")
	r.edit(feed, "a.test")
	r.edit(feed, "a.test", "deny.alway", "b.test")
	r.edit(feed, zipped(t, "a.test", 1), "deny.alway", "b.test")
	same(t, "revisions", len(r.applied), 1)
	same(t, "warnings of the misspelt key", r.logged("deny.alway: ignored"), 1)

	r.edit(feed, "a.test", "config.a.json", "{}")
	r.edit(feed, "a.test", "config.a.json", "{}", KeyLogSkip, "b.test")
	same(t, "revisions", len(r.applied), 3)
	same(t, "the same overlay", r.applied[2].Overlay == r.applied[0].Overlay, true)
}

func TestABadRevisionKeepsTheOldRules(t *testing.T) {
	r := start(t, "", KeyDeny, "a.test")
	for range 3 {
		same(t, "settled", r.edit(KeyDeny, "b.test\n10.0.0.0/33"), true)
	}
	same(t, "rules", r.denied(), "a.test")
	same(t, "failing", r.failing(), true)
	same(t, "log lines", r.logged("not loaded"), 1)
	mentions(t, r.logs.FilterMessageSnippet("not loaded").All()[0].ContextMap(), "deny.always:2")

	r.edit(KeyDeny, "c.test\n10.0.0.0/33")
	same(t, "log lines after another bad revision", r.logged("not loaded"), 2)
	r.edit(KeyDeny, "a.test")
	same(t, "failing after a revert", r.failing(), false)
	same(t, "revisions", len(r.applied), 1)

	r.fake.err = errors.New("unreadable")
	same(t, "settled", r.edit(), false)
	r.fake.err, r.check = nil, func(Revision) error { return errors.New("bad config") }
	r.edit(KeyDeny, "d.test")
	same(t, "rules", r.denied(), "a.test")
	same(t, "log lines", r.logged("not loaded"), 4)
}

func TestAFailedApplyIsRetriedWithBackoff(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := start(t, "", KeyDeny, "a.test")
		r.fake.files = filesOf(KeyDeny, "b.test")
		began := time.Now()
		var tries []time.Duration
		r.applying = func() error {
			if tries = append(tries, time.Since(began)); len(tries) < 4 {
				return errors.New("kernel is busy")
			}
			return nil
		}
		ctx, cancel := context.WithTimeout(t.Context(), time.Hour)
		defer cancel()
		r.Run(ctx, r.apply)
		same(t, "tries", tries, []time.Duration{0, firstRetry, 3 * firstRetry, 7 * firstRetry})
		same(t, "rules", r.denied(), "b.test")
		same(t, "log lines", r.logged("not loaded"), 1)
		same(t, "failing", r.failing(), false)
	})
}

func TestTheStoredRevisionIsNeverBehind(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "state")
	same(t, "first start", afterKill(t, dir), "exit")
	r := start(t, dir, KeyDeny, "a.test")
	same(t, "after a start", afterKill(t, dir), "a.test")

	r.applying = func() error {
		same(t, "during an apply", afterKill(t, dir), "b.test")
		return errors.New("kernel is busy")
	}
	r.edit(KeyDeny, "b.test")
	same(t, "after a failed apply", afterKill(t, dir), "a.test")

	r.applying = func() error { return nil }
	r.edit(KeyDeny, "b.test")
	r.edit(KeyDeny, "?")
	same(t, "after a reload", afterKill(t, dir), "b.test")
	r.edit()
	same(t, "after all rules went", afterKill(t, dir), "")

	write(t, dir, pendingFile, "damaged")
	same(t, "with a damaged newer copy", afterKill(t, dir), "exit")
}

func TestAFullDiskDoesNotHoldUpAnEdit(t *testing.T) {
	dir := t.TempDir()
	r := start(t, dir, KeyDeny, "a.test")
	scratch := filepath.Join(dir, scratchFile)
	write(t, scratch, "obstacle", "")
	same(t, "settled", r.edit(KeyDeny, "b.test"), false)
	same(t, "rules", r.denied(), "b.test")
	same(t, "gauge", testutil.ToFloat64(r.metrics.unsaved), 1)
	same(t, "the older copy is gone", afterKill(t, dir), "exit")

	must(t, os.RemoveAll(scratch))
	same(t, "settled", r.edit(KeyDeny, "b.test"), true)
	same(t, "stored at last", afterKill(t, dir), "b.test")
	same(t, "revisions", len(r.applied), 2)
}

func TestAnOlderCopyThatCannotGoHoldsUpAnEdit(t *testing.T) {
	dir := t.TempDir()
	r := start(t, dir, KeyDeny, "a.test")
	must(t, os.Remove(filepath.Join(dir, acceptedFile)))
	write(t, filepath.Join(dir, acceptedFile), "obstacle", "")
	write(t, filepath.Join(dir, scratchFile), "obstacle", "")
	same(t, "settled", r.edit(KeyDeny, "b.test"), false)
	same(t, "rules", r.denied(), "a.test")
	same(t, "failing", r.failing(), true)
}

func TestALogLineFollowsWhatItReports(t *testing.T) {
	r := start(t, "", KeyDeny, "a.test")
	var atLastLine Health
	var failingAtLastLine bool
	r.log = r.log.WithOptions(zap.Hooks(func(zapcore.Entry) error {
		atLastLine, failingAtLastLine = r.Health(), r.failing()
		return nil
	}))
	for _, rule := range []string{"bad/line", "b.test"} {
		r.edit(KeyDeny, rule)
		same(t, "the digest after "+rule, atLastLine.Digest, r.Health().Digest)
		same(t, "the error after "+rule, atLastLine.ReloadError != nil, rule == "bad/line")
		same(t, "the metric after "+rule, failingAtLastLine, rule == "bad/line")
	}
}
