package proxy

import (
	"sync"

	"golang.org/x/sys/unix"
)

const (
	pipeSize = 256 << 10

	// maxPipes bounds what relays with slow readers can pin, at 64 MiB and 512
	// descriptors. Past it, relays copy through buffers.
	maxPipes     = 256
	maxIdlePipes = 8
)

// buffer holds one chunk, or a client's first bytes.
type buffer [maxOpening]byte

type pipe struct{ out, in uintptr }

func (p *pipe) close() {
	_ = unix.Close(int(p.out))
	_ = unix.Close(int(p.in))
}

// pipePool lends out empty pipes. The zero value is ready.
type pipePool struct {
	mu   sync.Mutex
	idle []*pipe
	lent int
}

// get returns nil if no pipe is to be had.
func (pool *pipePool) get() *pipe {
	pool.mu.Lock()
	defer pool.mu.Unlock()
	if last := len(pool.idle) - 1; last >= 0 {
		p := pool.idle[last]
		pool.idle = pool.idle[:last]
		pool.lent++
		return p
	}
	var fds [2]int
	if pool.lent >= maxPipes || unix.Pipe2(fds[:], unix.O_CLOEXEC|unix.O_NONBLOCK) != nil {
		return nil
	}
	p := &pipe{out: uintptr(fds[0]), in: uintptr(fds[1])}
	_, _ = unix.FcntlInt(p.in, unix.F_SETPIPE_SZ, pipeSize) // a smaller pipe is only slower
	pool.lent++
	return p
}

// put takes a pipe back. One with bytes left in it must never reach another relay.
func (pool *pipePool) put(p *pipe, empty bool) {
	pool.mu.Lock()
	defer pool.mu.Unlock()
	pool.lent--
	if empty && len(pool.idle) < maxIdlePipes {
		pool.idle = append(pool.idle, p)
	} else {
		p.close()
	}
}

func (pool *pipePool) close() {
	pool.mu.Lock()
	defer pool.mu.Unlock()
	for _, p := range pool.idle {
		p.close()
	}
	pool.idle = nil
}
