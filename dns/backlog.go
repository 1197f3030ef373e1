package dns

import (
	"context"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"fastlet-egress/internal/background"
	"fastlet-egress/internal/budget"
)

const (
	// shortQueueBuffer is the size of a queue whose backlog the budget cannot pay for.
	shortQueueBuffer = 32 << 10

	// The long backlogs leave backlogFreeFactor times their memory for lookups in flight.
	backlogFreeFactor = 3

	// backlogTimeout is how long a queue must go without a full batch before its backlog counts as over.
	backlogTimeout = time.Second
)

var longBacklogCost = budget.Cost{Kernel: 2 * queueBuffer}

// backlogs bounds the memory of unread queries when many sandboxes flood at once. All
// queues together could hold 128 MiB, but they are nearly always empty, so only a queue
// that has fallen behind is charged. If the budget cannot pay, that queue is shortened.
// Server.Serve starts and stops run.
type backlogs struct {
	memory *budget.Account

	mu      sync.Mutex       // guards the fields below
	queues  map[int]*backlog // by descriptor
	charged int              // how many of the queues are paid for
}

type backlog struct {
	shortened bool
	recent    bool // it has had a full batch since the last call of expire
}

// noteFullBatch is called when a queue had at least as many datagrams as one batch takes.
func (b *backlogs) noteFullBatch(fd int) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if known := b.queues[fd]; known != nil {
		known.recent = true
		return
	}
	info := memoryInfo(fd)
	// An address with a single queue serves all its sandboxes from that one, which must not be shortened.
	if info[unix.SK_MEMINFO_RMEM_ALLOC] <= 2*shortQueueBuffer || !isOneOfMany(fd) {
		return
	}
	wanted := longBacklogCost.Times(b.charged + 1).Total()
	paid := backlogFreeFactor*wanted <= b.memory.Left() && b.memory.Take(longBacklogCost) == nil
	if paid {
		b.charged++
	} else {
		_ = setReceiveBuffer(fd, shortQueueBuffer) // it fails only for a closed socket
	}
	b.queues[fd] = &backlog{shortened: !paid, recent: true}
}

func isOneOfMany(fd int) bool {
	shared, _ := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_REUSEPORT)
	return shared != 0
}

// run ends backlogs as they pass, until ctx ends.
func (b *backlogs) run(ctx context.Context) {
	background.Every(ctx, backlogTimeout, b.expire)
}

func (b *backlogs) expire() {
	b.mu.Lock()
	defer b.mu.Unlock()
	for fd, queue := range b.queues {
		switch {
		case queue.recent:
			queue.recent = false
			continue
		case queue.shortened:
			_ = setReceiveBuffer(fd, queueBuffer)
		default:
			b.memory.Release(longBacklogCost)
			b.charged--
		}
		delete(b.queues, fd)
	}
}
