package nft

import (
	"maps"
	"sync"
)

// damage is what other programs have done to our tables since the last rebuild.
type damage struct {
	touched map[string]bool // the names of chains and sets
	unseen  bool            // there were changes that no event has described
}

// damageLog passes damage from a Monitor to the next Rebuild. It is safe for concurrent use.
type damageLog struct {
	mu      sync.Mutex // guards pending
	pending damage
}

func (l *damageLog) add(d damage) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.pending.touched == nil {
		l.pending.touched = map[string]bool{}
	}
	maps.Copy(l.pending.touched, d.touched)
	l.pending.unseen = l.pending.unseen || d.unseen
}

func (l *damageLog) note(name string) { l.add(damage{touched: map[string]bool{name: true}}) }

func (l *damageLog) take() (taken damage) {
	l.mu.Lock()
	defer l.mu.Unlock()
	taken, l.pending = l.pending, damage{}
	return taken
}
