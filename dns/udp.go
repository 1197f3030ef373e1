package dns

import (
	"context"
	"fmt"
	"runtime"
)

// udpWorkers leaves half the processors to everything else, however many
// sandboxes flood.
func udpWorkers() int { return min(max(runtime.GOMAXPROCS(0)/2, 1), 4) }

type udpWorker struct {
	*Server
	*batch
	answered int  // queries of this round that did not have to wait
	deferred bool // a query of this round has to wait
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
	w := &udpWorker{Server: s, batch: newBatch()}
	for err == nil && ctx.Err() == nil {
		var ready []int
		ready, err = poller.wait(w.answered, w.deferred)
		w.answered, w.deferred = 0, false
		for i := 0; i < len(ready) && err == nil; i++ {
			err = w.serveBatch(ctx, ready[i])
		}
	}
	if ctx.Err() != nil {
		return nil
	}
	return fmt.Errorf("serving DNS over UDP: %w", err)
}

func (w *udpWorker) serveBatch(ctx context.Context, fd int) error {
	n, err := w.receive(fd)
	if n == batchSize {
		w.backlogs.noteFullBatch(fd)
	}
	var l lookup
	for i := range n {
		packet := w.packet(i)
		switch {
		case !w.begin(&l, w.peers[i].addr(), packet, false):
		case l.waits():
			w.deferred = true
			w.finishLater(ctx, fd, w.peers[i], l)
		default:
			w.answered++
			w.queue(i, w.appendReply(packet[:0], &l), l.outcome)
		}
	}
	w.flush(fd, w.metrics)
	return err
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
