package commands

import (
	"fmt"
	"io"
	"sync"
)

const eraseLine = "\r\x1b[K"

// progress is a line on a terminal that counts the pods which have been asked.
type progress struct {
	to    io.Writer // nil if nothing is to be shown
	total int

	mu   sync.Mutex // guards done, and writing
	done int
}

func newProgress(out *output, total int) *progress {
	p := &progress{total: total}
	if total > 1 && isTerminal(out.cmd.ErrOrStderr()) {
		p.to = out.cmd.ErrOrStderr()
		p.draw()
	}
	return p
}

func (p *progress) advance() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.done++
	p.draw()
}

func (p *progress) draw() {
	if p.to != nil {
		fmt.Fprintf(p.to, "%sAsked %d of %d pods", eraseLine, p.done, p.total)
	}
}

// erase comes after the last advance.
func (p *progress) erase() {
	if p.to != nil {
		fmt.Fprint(p.to, eraseLine)
	}
}
