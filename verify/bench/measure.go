package main

import (
	"regexp"
	"runtime/debug"
	"slices"

	"fastlet-egress/verify/lab"
)

// The columns of the table. Each has a contender in a lab of its own.
const (
	egressColumn = iota
	referenceColumn
	poolColumn // egress under poolLimits
	columnCount
)

var columnNames = [columnCount]string{"egress", "reference", "pool"}

// An experiment takes samples from its contenders in turn, so that whatever
// else the machine does falls on all of them.
type experiment struct {
	name      string
	method    method // of egress
	reference string // the reference's name

	// contenders may have gaps. Without a contender in egressColumn, the goals are for poolColumn.
	contenders [columnCount]contender
	rounds     rounds
	rows       []row
}

// rounds is how many samples each contender gives. It never depends on their values.
type rounds struct{ warmUp, counted int }

// A contender sets up a lab.
type contender func(lab.T) sampler

type sampler func() sample

type sample map[*quantity]float64

type quantity struct {
	unit         string
	moreIsBetter bool
}

// series is what one contender gave, in the order of the rounds.
type series struct {
	values map[*quantity][]float64
	failed bool
}

type results [columnCount]series

func (r results) failed() bool {
	return slices.ContainsFunc(r[:], func(s series) bool { return s.failed })
}

// measure runs the contenders whose column matches. If one fails, the others go on.
func (e experiment) measure(columns *regexp.Regexp) (got results) {
	var running [columnCount]*runningContender
	for column, setUp := range e.contenders {
		if setUp != nil && columns.MatchString(columnNames[column]) {
			running[column], got[column].values = startContender(setUp), map[*quantity][]float64{}
		}
	}
	for round := range e.rounds.warmUp + e.rounds.counted {
		for column, c := range running {
			if c == nil {
				continue
			}
			for q, value := range c.sample() {
				if round >= e.rounds.warmUp {
					got[column].values[q] = append(got[column].values[q], value)
				}
			}
		}
	}
	for column, c := range running {
		if c != nil && !c.stop() {
			got[column] = series{failed: true}
		}
	}
	return got
}

// runningContender has a goroutine, which a failure in its lab ends. stop waits for that goroutine.
type runningContender struct {
	requests  chan struct{}
	samples   chan sample // closed once the lab is gone
	succeeded bool        // set before samples is closed
}

// startContender returns once the lab is set up, or has failed.
func startContender(setUp contender) *runningContender {
	c := &runningContender{requests: make(chan struct{}, 1), samples: make(chan sample)}
	go func() {
		defer close(c.samples)
		c.succeeded = lab.Scope(func(t lab.T) {
			defer func() {
				if cause := recover(); cause != nil {
					t.Errorf("panic: %v\n%s", cause, debug.Stack())
				}
			}()
			take := setUp(t)
			c.samples <- nil
			for range c.requests {
				c.samples <- take()
			}
		})
	}()
	<-c.samples
	return c
}

// sample returns nil once the contender has failed.
func (c *runningContender) sample() sample {
	select {
	case c.requests <- struct{}{}:
	default: // nobody has taken the last request
	}
	return <-c.samples
}

func (c *runningContender) stop() (succeeded bool) {
	close(c.requests)
	<-c.samples
	return c.succeeded
}
