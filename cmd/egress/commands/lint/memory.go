package lint

import (
	"fastlet-egress/internal/budget"
	"fastlet-egress/overlay"
)

// Memory compares what a revision needs with a container's memory limit.
type Memory struct {
	Limit   budget.Bytes `json:"limitBytes"`
	Room    budget.Bytes `json:"roomBytes"`    // the part of Limit that an otherwise idle pod has for rules
	Load    budget.Bytes `json:"loadBytes"`    // to start with the revision
	Replace budget.Bytes `json:"replaceBytes"` // to replace all its keys at once
}

// checkMemory fails a revision that the daemon would refuse under this limit.
func (r *Result) checkMemory(need overlay.Need, limit budget.Bytes) {
	m := &Memory{Limit: limit, Room: overlay.Room(limit), Load: need.Load, Replace: need.Replace}
	r.Memory = m
	switch {
	case m.Load > m.Room:
		r.fail("", 0, "the rules need %s of memory, and a limit of %s leaves %s for them; shorten the feeds or raise the limit", m.Load, m.Limit, m.Room)
	case m.Replace > m.Room:
		r.warn("", 0, "the rules fit, but updating all keys at once needs %s, and a limit of %s leaves %s; split large feeds into several keys and update one at a time, or raise the limit",
			m.Replace, m.Limit, m.Room)
	}
}
