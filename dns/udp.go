package dns

import (
	"context"
	"fmt"
	"runtime"
	"time"
)

// udpWorkers leaves half the processors to everything else, however many
// sandboxes flood.
func udpWorkers() int { return min(max(runtime.GOMAXPROCS(0)/2, 1), 4) }

type udpWorker struct {
	*Server
	*batch
	poller *poller
}

// serveUDP serves its sockets in turn, one batch from each that has any. A
// goroutine for each socket would leave the order to the scheduler, which lets
// a busy one run for 10 ms before it even looks at the others.
func (s *Server) serveUDP(ctx context.Context, sockets []int) error {
	poller, err := newPoller(ctx, sockets)
	if err != nil {
		return fmt.Errorf("serving DNS over UDP: %w", err)
	}
	defer poller.close()
	w := &udpWorker{Server: s, batch: newBatch(), poller: poller}
	for err == nil && ctx.Err() == nil {
		var ready []int
		ready, err = poller.wait()
		for i := 0; i < len(ready) && err == nil; i++ {
			err = w.serveBatch(ctx, ready[i])
		}
	}
	if ctx.Err() != nil {
		return nil
	}
	return fmt.Errorf("serving DNS over UDP: %w", err)
}

// serveBatch charges the batch to the subjects that sent it. While a subject has to wait, its queue is
// not read. The kernel then drops what the queue cannot hold, which costs this process nothing.
func (w *udpWorker) serveBatch(ctx context.Context, fd int) error {
	n, err := w.receive(fd)
	if err != nil {
		return err
	}
	if n == batchSize {
		w.backlogs.noteFullBatch(fd)
	}
	var l lookup
	var payer string
	var cost, pause time.Duration
	for i := range n {
		packet := w.packet(i)
		switch {
		case !w.begin(&l, w.peers[i].addr(), packet, false):
		case l.waits():
			w.finishLater(ctx, fd, w.peers[i], l)
		default:
			w.queue(i, w.appendReply(packet[:0], &l), l.outcome)
		}
		if i > 0 && l.subject.UID != payer {
			pause, cost = max(pause, w.cfg.Pacer.Charge(payer, cost)), 0
		}
		payer, cost = l.subject.UID, cost+l.cost()
	}
	w.flush(fd, w.metrics)
	if n == 0 {
		return nil
	}
	return w.poller.pause(fd, max(pause, w.cfg.Pacer.Charge(payer, cost)))
}

func (s *Server) finishLater(ctx context.Context, fd int, client peer, l lookup) {
	s.handlers.Go(func() {
		s.finish(ctx, &l)
		reply := s.appendReply(nil, &l)
		s.release(&l) // before the reply, or the client's next query could find the quota full
		if !client.send(fd, reply) {
			s.metrics.replyFailed[l.outcome].Inc()
		}
	})
}
