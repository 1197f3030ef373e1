package proxy

import (
	"context"
	"time"
)

// pacer is the part of *cpu.Pacer that the server uses. Tests replace it.
type pacer interface {
	Charge(uid string, work time.Duration) (wait time.Duration)
	Wait(ctx context.Context, uid string, work time.Duration) error
}

// Low estimates of CPU time. They decide only which subjects count as noisy: see cpu.Pacer. A subject
// never waits within its guarantee, so with a tenth of the true cost it could still reach the limit.
const (
	connectionWork = 180 * time.Microsecond
	refusalWork    = 30 * time.Microsecond
	chunkWork      = 12 * time.Microsecond // to read some bytes and write them on, however few

	relayWorkPerKiB = 150 * time.Nanosecond
	parseWorkPerKiB = 600 * time.Nanosecond // for a preamble, or for TLS on both sides
)

// Pace makes the connection pay for work that it is about to do. It waits only if the process is
// near its CPU limit and the subject has used more than its guarantee. Hold no lock across it.
func (c *conn) Pace(work time.Duration) {
	_ = c.server.pacer.Wait(c.ctx, c.uid, work) // it fails once the connection has ended, and then so does the work
}

// paceChunk is Pace for bytes that have just been read.
func (c *conn) paceChunk(size int, perKiB time.Duration) {
	c.Pace(chunkWork + perKiB*time.Duration(size)/1024)
}
