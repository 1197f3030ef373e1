// Package logs writes the daemon's log, and never lets a caller wait for the log's reader.
package logs

import (
	"fmt"
	"io"
	"unicode"
	"unicode/utf8"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
)

// New returns a logger that queues JSON lines for out, and drops and counts those
// that do not fit the queue. Call its Sync before the process exits.
func New(out io.Writer, level zapcore.LevelEnabler, reg prometheus.Registerer) *zap.Logger {
	format := zap.NewProductionEncoderConfig()
	format.EncodeTime, format.EncodeDuration = zapcore.ISO8601TimeEncoder, zapcore.StringDurationEncoder
	format.CallerKey = zapcore.OmitKey // the caller only picks a line's quota
	dropped := promauto.With(reg).NewCounter(prometheus.CounterOpts{
		Name: "egress_log_lines_dropped_total", Help: "Log lines that were lost because standard output did not take them.",
	})
	return zap.New(&core{level, zapcore.NewJSONEncoder(format), newQueue(out, dropped)}, zap.AddCaller())
}

// core encodes entries and queues them.
type core struct {
	zapcore.LevelEnabler
	encoder zapcore.Encoder
	queue   *queue
}

func (c *core) With(fields []zapcore.Field) zapcore.Core {
	encoder := c.encoder.Clone()
	for _, field := range fields {
		field.AddTo(encoder)
	}
	return &core{c.LevelEnabler, encoder, c.queue}
}

func (c *core) Check(entry zapcore.Entry, checked *zapcore.CheckedEntry) *zapcore.CheckedEntry {
	if c.Enabled(entry.Level) {
		return checked.AddCore(entry, c)
	}
	return checked
}

func (c *core) Write(entry zapcore.Entry, fields []zapcore.Field) error {
	encoded, err := c.encoder.EncodeEntry(entry, fields)
	if err != nil {
		return err
	}
	defer encoded.Free()
	c.queue.put(line{text: escapeControls(encoded.Bytes()), source: entry.Caller.FullPath(), isError: entry.Level >= zapcore.ErrorLevel})
	return nil
}

func (c *core) Sync() error {
	c.queue.flush()
	return nil
}

// escapeControls returns a copy of a JSON line in which no character acts on a terminal,
// breaks the line or reorders its text. JSON itself escapes only those below U+0020.
func escapeControls(encoded []byte) []byte {
	escaped := make([]byte, 0, len(encoded))
	for _, r := range string(encoded) {
		if r > '~' && unicode.In(r, unicode.Cc, unicode.Zl, unicode.Zp, unicode.Bidi_Control) {
			escaped = fmt.Appendf(escaped, `\u%04x`, r)
		} else {
			escaped = utf8.AppendRune(escaped, r)
		}
	}
	return escaped
}
