package state

import "errors"

// The errors of a process that cannot take changes.
var (
	ErrStarting = errors.New("the egress process is starting, and waits for the operator's rules")
	ErrStopping = errors.New("the egress process is stopping")
)

// Level says how well the kernel matches the view. Each level includes those before it.
type Level uint8

// The levels, worst first.
const (
	// Failing means that the process is still starting, or that its last rebuild failed.
	Failing Level = iota

	// Serving means that changes are taken, though they may have to wait for a
	// rebuild. The Fastlet fails every binding at one bad probe, so its probe asks for no more.
	Serving

	// Enforcing means that the kernel is known to hold the current rules.
	Enforcing

	// Ready means that the rules also have traffic to police: on a node, the slot interface exists.
	Ready
)

// Status is a level, and why the next one has not been reached.
type Status struct {
	Level  Level
	Reason error
}

// Require returns the reason if the status is below a level.
func (s Status) Require(level Level) error {
	if s.Level < level {
		return s.Reason
	}
	return nil
}
