package proxy

import (
	"cmp"

	"github.com/prometheus/client_golang/prometheus"
)

// pump copies one direction of a relay, a chunk at a time. It borrows a buffer or
// a pipe only once there are bytes to read, and returns it when they are written,
// so an idle relay holds neither. io.Copy would keep its pipe while it waits.
// One goroutine uses a pump.
type pump struct {
	from, to *socket
	pools    *pools
	bytes    prometheus.Counter

	// maySplice is set while the quota pays for a pipe.
	maySplice bool

	// bulk is set if the last chunk was large. Only then is splice faster than a copy.
	bulk bool

	// The current chunk is in either buf or pipe.
	buf           *buffer
	pipe          *pipe
	size, written int
	err           error // of the last system call
}

// read waits for a chunk. After a nil error, call write or release.
func (p *pump) read() error {
	if p.from.tunnel != nil {
		return p.readTunnel()
	}
	waitErr := p.from.raw.Read(p.tryRead)
	return cmp.Or(waitErr, p.err)
}

// readTunnel holds its buffer while it waits, because TLS may have bytes that the socket no longer has.
func (p *pump) readTunnel() (err error) {
	p.buf = p.pools.getBuffer()
	p.size, err = p.from.Read(p.buf[:])
	if p.size > 0 {
		return nil // TLS reports an error again at the next read
	}
	p.release()
	return err
}

// tryRead returns false, with nothing borrowed, if no bytes have arrived.
func (p *pump) tryRead(fd uintptr) (done bool) {
	if !p.maySplice || !p.bulk || !p.trySplice(fd) {
		p.buf = p.pools.getBuffer()
		p.size, p.err = readNow(fd, p.buf[:])
	}
	if p.err != nil {
		p.release()
		return !wouldBlock(p.err)
	}
	p.bulk = p.size >= chunkSize
	return true
}

// trySplice returns false if it got no bytes, and leaves it to a plain read to find
// out why. splice stops for good at TCP's urgent pointer, while read steps over it.
func (p *pump) trySplice(fd uintptr) (done bool) {
	p.pipe = p.pools.pipes.get()
	if p.pipe == nil {
		return false
	}
	p.size, p.err = splice(int(fd), p.pipe.in, pipeSize)
	if p.size > 0 {
		return true
	}
	p.release()
	return p.err != nil && !wouldBlock(p.err)
}

// write sends the chunk and releases it.
func (p *pump) write() error {
	defer p.release()
	p.to.writing.Store(true)
	var waitErr error
	if p.pipe != nil {
		waitErr = p.to.raw.Write(p.tryEmptyPipe)
	} else {
		p.written, p.err = p.to.Write(p.buf[:p.size])
	}
	p.bytes.Add(float64(p.written))
	if err := cmp.Or(waitErr, p.err); err != nil {
		return err
	}
	p.to.writing.Store(false)
	return nil
}

// tryEmptyPipe returns false to wait for room in the send queue.
func (p *pump) tryEmptyPipe(fd uintptr) (done bool) {
	for p.written < p.size {
		var n int
		n, p.err = splice(p.pipe.out, int(fd), p.size-p.written)
		if p.err != nil {
			return !wouldBlock(p.err)
		}
		p.written += n
	}
	return true
}

func (p *pump) release() {
	if p.buf != nil {
		p.pools.putBuffer(p.buf)
	}
	if p.pipe != nil {
		p.pools.pipes.put(p.pipe, p.written == p.size)
	}
	p.buf, p.pipe, p.size, p.written = nil, nil, 0, 0
}
