package proxy

import (
	"sync"

	"golang.org/x/sys/unix"
)

const (
	chunkSize = 8 << 10
	pipeSize  = 256 << 10

	// maxPipes keeps pipes within the kernel's default limit for one user. Past it,
	// relays copy through buffers.
	maxPipes     = 256
	maxIdlePipes = 8
)

// buffer holds the bytes of one read.
type buffer [chunkSize]byte

// pools lends buffers and pipes to all relays. The zero value is ready.
type pools struct {
	buffers sync.Pool
	pipes   pipePool
}

func (p *pools) getBuffer() *buffer {
	if buf, ok := p.buffers.Get().(*buffer); ok {
		return buf
	}
	return new(buffer)
}

func (p *pools) putBuffer(buf *buffer) { p.buffers.Put(buf) }

// pipe is the pair of descriptors through which splice moves bytes between sockets.
type pipe struct{ out, in int }

func (p *pipe) close() {
	_ = unix.Close(p.out)
	_ = unix.Close(p.in)
}

// pipePool lends out empty pipes.
type pipePool struct {
	mu   sync.Mutex // guards the fields below
	idle []*pipe
	lent int
}

// get returns nil if no pipe is available.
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
	p := &pipe{out: fds[0], in: fds[1]}
	_, _ = unix.FcntlInt(uintptr(p.in), unix.F_SETPIPE_SZ, pipeSize) // a smaller pipe is only slower
	pool.lent++
	return p
}

// put takes a pipe back. A pipe with bytes left in it must never reach another relay.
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
