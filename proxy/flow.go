package proxy

import (
	"sync/atomic"
	"time"

	"fastlet-egress/internal/events"
)

// maxSharedMeters bounds the targets that one connection remembers. Past it, each origin connection is a flow.
const maxSharedMeters = 16

// flow reports a connection's bytes to the flow records. Bytes are counted before they are written on, so
// that none can arrive uncounted. conn.mu guards the fields, but meter may be read without it.
//
// A relay becomes a flow once its preamble has been judged for good. Bytes that pass before then wait a
// moment for the name. A connection whose requests are read is one flow for each host and address that
// it reaches, however many origin connections that takes.
type flow struct {
	meter    atomic.Pointer[events.Meter]
	borrowed bool // the meter is one of the parent's

	earlySent, earlyReceived int
	nameTimer                *time.Timer // set by the first early bytes

	byTarget map[events.Target]*events.Meter // lent to origin connections
}

// count takes bytes that are about to pass, as sent and received by the sandbox.
func (c *conn) count(sent, received int) {
	meter := c.flow.meter.Load()
	if meter == nil {
		meter = c.countEarly(sent, received)
	}
	meter.Sent(sent)
	meter.Received(received)
}

// countEarly returns the meter, and counts nothing, if the flow has started meanwhile.
func (c *conn) countEarly(sent, received int) *events.Meter {
	c.mu.Lock()
	defer c.mu.Unlock()
	f := &c.flow
	if meter := f.meter.Load(); meter != nil || c.ended {
		return meter
	}
	f.earlySent += sent
	f.earlyReceived += received
	if f.nameTimer == nil {
		f.nameTimer = time.AfterFunc(c.server.timeouts.flowName, c.startFlow)
	}
	return nil
}

// startFlow counts the connection, or gives a flow that has started the name that has shown since.
func (c *conn) startFlow() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.ended {
		c.startFlowLocked()
	}
}

func (c *conn) startFlowLocked() {
	f := &c.flow
	if meter := f.meter.Load(); meter != nil {
		if c.relay.Name != "" {
			meter.Rename(c.relay.Name)
		}
		return
	}
	meter := c.server.recorder.Meter(c.uid, c.targetLocked())
	meter.Sent(f.earlySent)
	meter.Received(f.earlyReceived)
	f.meter.Store(meter)
}

// targetLocked gives the sandbox's own address for a chained connection, as the chained proxy may dial any other.
func (c *conn) targetLocked() events.Target {
	to := peerOf(c.relay)
	if c.upstream != nil && c.upstream.chained {
		to = c.relay.Destination
	}
	return events.Target{Name: c.relay.Name, Addr: to.Addr(), Port: to.Port()}
}

// joinFlow is startFlow for an origin connection.
func (c *conn) joinFlow() {
	c.parent.mu.Lock()
	defer c.parent.mu.Unlock()
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.ended {
		return
	}
	shared, target := &c.parent.flow, c.targetLocked()
	if meter := shared.byTarget[target]; meter != nil {
		c.flow.meter.Store(meter)
		c.flow.borrowed = true
		return
	}
	c.startFlowLocked()
	if shared.byTarget == nil {
		shared.byTarget = map[events.Target]*events.Meter{}
	}
	if len(shared.byTarget) < maxSharedMeters {
		shared.byTarget[target], c.flow.borrowed = c.flow.meter.Load(), true
	}
}

// endFlowLocked makes a flow of bytes that have passed, even if the connection was denied after them.
func (c *conn) endFlowLocked() {
	f := &c.flow
	if f.nameTimer != nil {
		f.nameTimer.Stop()
		if f.meter.Load() == nil {
			c.startFlowLocked()
		}
	}
	if !f.borrowed {
		f.meter.Load().Close()
	}
	for _, meter := range f.byTarget {
		meter.Close()
	}
}
