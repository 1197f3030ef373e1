package overlay

import "sync"

// Health says which revision is in force, and whether it is the published one.
type Health struct {
	Digest, AuditDigest string // the Overlay's
	ConfigsDigest       string // of the keys config.<id>.json
	FlowLog             bool

	ReloadError error // why the published revision is not in force
	Unsaved     bool  // a restart would have no copy of the revision to fall back on
}

// sharedHealth is the part of a Reloader's state that other goroutines may read.
type sharedHealth struct {
	mu  sync.Mutex // guards now
	now Health
}

func (s *sharedHealth) update(change func(*Health)) {
	s.mu.Lock()
	defer s.mu.Unlock()
	change(&s.now)
}

func (s *sharedHealth) describe(revision Revision) {
	s.update(func(h *Health) {
		h.Digest, h.AuditDigest = revision.Overlay.Digest, revision.Overlay.AuditDigest
		h.ConfigsDigest, h.FlowLog = digest(revision.keys, configKey), revision.FlowLog
	})
}

// Health may be called from any goroutine.
func (r *Reloader) Health() Health {
	r.health.mu.Lock()
	defer r.health.mu.Unlock()
	return r.health.now
}
