// Package logs writes the daemon's log, and never lets a caller wait for the log's reader.
package logs

import (
	"io"
	"time"

	"fastlet-egress/internal/policy"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
)

// New returns a logger that queues JSON lines for out, and drops and counts those
// that do not fit the queue. Every line carries the fields. Call its Sync before the process exits.
func New(out io.Writer, level zapcore.LevelEnabler, reg prometheus.Registerer, fields ...zap.Field) *zap.Logger {
	format := zap.NewProductionEncoderConfig()
	format.EncodeTime, format.EncodeDuration = zapcore.ISO8601TimeEncoder, zapcore.StringDurationEncoder
	format.CallerKey = zapcore.OmitKey // the caller only picks a line's quota
	dropped := promauto.With(reg).NewCounter(prometheus.CounterOpts{
		Name: "egress_log_lines_dropped_total", Help: "Log lines that were lost because standard output did not take them.",
	})
	root := &core{LevelEnabler: level, encoder: zapcore.NewJSONEncoder(format)}
	for _, field := range fields {
		field.AddTo(root.encoder)
	}
	root.queue = newQueue(out, dropped, root.encodeLoss)
	return zap.New(root, zap.AddCaller())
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
	text, err := c.encode(entry, fields...)
	if err != nil {
		return err
	}
	c.queue.put(line{text: text, source: entry.Caller.FullPath(), isError: entry.Level >= zapcore.ErrorLevel})
	return nil
}

func (c *core) encode(entry zapcore.Entry, fields ...zapcore.Field) ([]byte, error) {
	encoded, err := c.encoder.EncodeEntry(entry, fields)
	if err != nil {
		return nil, err
	}
	defer encoded.Free()
	return policy.EscapeJSON(encoded.Bytes()), nil
}

// encodeLoss returns the line that tells the log's reader how many lines it has missed.
func (c *core) encodeLoss(lines uint64) []byte {
	entry := zapcore.Entry{Level: zapcore.WarnLevel, Time: time.Now(), Message: "log lines were dropped, because standard output did not take them"}
	text, _ := c.encode(entry, zap.String("opensandbox.event", "egress.log_dropped"), zap.Uint64("dropped", lines)) // these fields cannot fail
	return text
}

func (c *core) Sync() error {
	c.queue.flush()
	return nil
}
