package logs

import (
	"encoding/json"
	"fmt"
	"io"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/testutil"
	"go.uber.org/zap"
)

// reader takes a line each pause, once it has been started.
type reader struct {
	started chan struct{}
	pause   time.Duration
	err     error

	mu    sync.Mutex
	lines []string
}

func (r *reader) Write(text []byte) (int, error) {
	<-r.started
	time.Sleep(r.pause)
	r.mu.Lock()
	defer r.mu.Unlock()
	r.lines = append(r.lines, string(text))
	return len(text), r.err
}

func (r *reader) got(text string) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.ContainsFunc(r.lines, func(line string) bool { return strings.Contains(line, text) })
}

func stalled() (*zap.Logger, *reader, prometheus.Collector) {
	out := &reader{started: make(chan struct{})}
	log := New(out, zap.InfoLevel, prometheus.NewRegistry())
	return log, out, log.Core().(*core).queue.dropped
}

func TestNoisySourcesKeepOutNoOtherLine(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		log, out, dropped := stalled()
		const flood = 2000
		for i := range flood {
			log.Info(strings.Repeat("x", 1000), zap.Int("i", i))
			log.Warn(strings.Repeat("y", 1000), zap.Int("i", i))
			log.Error(strings.Repeat("z", 1000), zap.Int("i", i))
		}
		log.Info("a rare line")
		log.Error("the cause")
		close(out.started)
		_ = log.Sync()
		if !out.got("a rare line") || !out.got("the cause") {
			t.Error("a quiet source lost its line")
		}
		const lossReports = 1
		lost := int(testutil.ToFloat64(dropped))
		if lost < flood || lost+len(out.lines) != 3*flood+2+lossReports {
			t.Errorf("%d lines were written and %d counted as dropped", len(out.lines), lost)
		}
		if !out.got(fmt.Sprintf(`"dropped":%d}`, lost)) {
			t.Error("no line tells of the loss")
		}
	})
}

func TestAnExitDoesNotWaitForAStalledReader(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		log, out, _ := stalled()
		defer close(out.started)
		start := time.Now()
		log.Error("the cause")
		_ = log.Sync()
		if took := time.Since(start); took > time.Second {
			t.Errorf("the exit took %v", took)
		}
	})
}

func TestASlowReaderGetsTheLastError(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		log, out, _ := stalled()
		out.pause = 30 * time.Millisecond
		close(out.started)
		for range 1000 {
			log.Info("routine")
		}
		log.Error("the cause")
		_ = log.Sync()
		if !out.got("the cause") {
			t.Error("the error was lost behind the backlog")
		}
	})
}

func TestAFailedWriteIsCounted(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		log, out, dropped := stalled()
		out.err = io.ErrClosedPipe
		close(out.started)
		log.Info("lost")
		_ = log.Sync()
		if got := testutil.ToFloat64(dropped); got != 1 {
			t.Errorf("%v lines are counted as dropped", got)
		}
	})
}

func TestControlCharactersAreEscaped(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const controls = "\x1b\n\x7f\u0085\u009b\u200b\u2028\u202e"
		const text = "bücher" + controls
		log, out, _ := stalled()
		close(out.started)
		log.With(zap.String("fixed", text)).Info(text, zap.String("field", text))
		_ = log.Sync()
		line := strings.TrimSuffix(out.lines[0], "\n")
		var fields map[string]string
		if err := json.Unmarshal([]byte(line), &fields); err != nil || strings.ContainsAny(line, controls) {
			t.Fatalf("%q: %v", line, err)
		}
		if fields["msg"] != text || fields["fixed"] != text || fields["field"] != text || len(fields) != 5 {
			t.Errorf("the line reads as %q", fields)
		}
	})
}
