// Package kube reads the operator's rules from ConfigMaps through the
// Kubernetes API, which tells of an edit long before the kubelet would.
//
// Each ConfigMap has a watch on its one name, and the last content seen stays
// in force when the ConfigMap or the API server goes away.
package kube

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/http"
	"strings"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"go.uber.org/zap"

	"fastlet-egress/internal/background"
	"fastlet-egress/internal/budget"
	"fastlet-egress/overlay"
)

// The pause before a watch is made again doubles between these, and is then
// lengthened by up to itself so that a fleet does not come back in step.
const (
	firstPause = 100 * time.Millisecond
	lastPause  = 2 * time.Second
)

// startTimeout is how long a silent API server can keep a start from its stored rules.
const startTimeout = 3 * time.Second

var errNotFound = errors.New("it does not exist")

// Source is the overlay.Source for a list of ConfigMaps. Its only goroutines
// are those that Read and Watch wait for.
type Source struct {
	client   *client
	instance string
	log      *zap.Logger
	tracked  []*tracked

	// Read writes these, and Locate and Refused read them. The Reloader never overlaps those calls.
	listed   bool
	revision []part
	holders  map[string]int // for each key, its index in revision
}

// tracked is what we know of one ConfigMap.
type tracked struct {
	name     Name
	watching prometheus.Gauge
	memory   *budget.Account

	mu     sync.Mutex // guards the fields below
	last   *configMap // the last content seen; never changed in place
	err    error      // why last may be nil or out of date
	warned bool       // err has been logged
}

// part is what one ConfigMap gave to the revision that Read returned last.
type part struct {
	name     Name
	metadata metadata
	edited   bool // since the revision before
}

// New checks the credentials' files. It does not contact the API server.
func New(config Config, log *zap.Logger, registerer prometheus.Registerer) (*Source, error) {
	client, err := newClient(config)
	if err != nil {
		return nil, fmt.Errorf("credentials for the Kubernetes API: %w", err)
	}
	watching := promauto.With(registerer).NewGaugeVec(prometheus.GaugeOpts{
		Name: "egress_overlay_configmap_watched", Help: "1 while the ConfigMap exists and its watch is open.",
	}, []string{"configmap"})
	s := &Source{client: client, instance: config.Instance, log: log}
	for _, name := range config.ConfigMaps {
		s.tracked = append(s.tracked, &tracked{name: name, memory: config.Memory, watching: watching.WithLabelValues(name.String())})
	}
	return s, nil
}

// Read merges the last content seen of every ConfigMap. It fails while one has
// never been seen, as the others alone could leave a deny out. Only the first
// call asks the API server; after that, Watch does. The files are the
// ConfigMaps' own memory, which has been charged already.
func (s *Source) Read(ctx context.Context, _ overlay.Reserve) (overlay.Files, error) {
	if !s.listed {
		s.listed = true
		ctx, cancel := context.WithTimeout(ctx, startTimeout)
		defer cancel()
		var lists sync.WaitGroup
		for _, t := range s.tracked {
			lists.Go(func() {
				found, _, err := s.client.list(ctx, t.name)
				t.update(found, err)
			})
		}
		lists.Wait()
	}

	files, holders := overlay.Files{}, map[string]int{}
	revision := make([]part, len(s.tracked))
	for i, t := range s.tracked {
		content, err := t.content()
		if err != nil {
			return nil, fmt.Errorf("ConfigMap %s: %w", t.name, err)
		}
		revision[i] = part{t.name, content.Metadata, s.revision != nil && s.revision[i].metadata != content.Metadata}
		for key, data := range content.Data {
			holders[files.Merge(t.name.String(), key, data)] = i
		}
		for key, data := range content.BinaryData {
			holders[files.Merge(t.name.String(), key, data)] = i
		}
	}
	delete(holders, "")
	s.revision, s.holders = revision, holders
	return files, nil
}

// Locate returns "configmap/NAMESPACE/NAME/KEY". A key that is in no ConfigMap
// is put in the first.
func (s *Source) Locate(key string) string {
	return "configmap/" + s.tracked[s.holders[key]].name.String() + "/" + ownKey(key)
}

// Faults returns an error for each ConfigMap whose next edit would be missed. Any goroutine may call it.
func (s *Source) Faults() (faults []error) {
	for _, t := range s.tracked {
		t.mu.Lock()
		if t.err != nil {
			faults = append(faults, fmt.Errorf("the ConfigMap %s cannot be followed: %w", t.name, t.err))
		}
		t.mu.Unlock()
	}
	return faults
}

// ownKey is a key as its ConfigMap has it, without what Files.Merge may have added.
func ownKey(key string) string {
	key, _, _ = strings.Cut(key, "@")
	return key
}

// Watch follows every ConfigMap until ctx ends. It may be called again afterwards.
func (s *Source) Watch(ctx context.Context, changed func()) {
	changed()
	var watches sync.WaitGroup
	for _, t := range s.tracked {
		watches.Go(func() { s.follow(ctx, t, changed) })
	}
	watches.Wait()
}

func (s *Source) follow(ctx context.Context, t *tracked, changed func()) {
	for pause := firstPause; ; pause = min(2*pause, lastPause) {
		start := time.Now()
		err := s.listAndWatch(ctx, t, changed)
		if ctx.Err() != nil {
			return
		}
		// Gone only says that our version is too old to watch from.
		if err != nil && !hasStatus(err, http.StatusGone) {
			if t.update(nil, err) {
				changed()
			}
			s.reportState(t)
		}
		if time.Since(start) > lastPause {
			pause = firstPause
		}
		if !background.Sleep(ctx, pause+rand.N(pause)) {
			return
		}
	}
}

// listAndWatch starts from a fresh list each time, so that neither a compacted
// history nor an etcd restored from backup can hide an edit.
func (s *Source) listAndWatch(ctx context.Context, t *tracked, changed func()) error {
	found, version, err := s.client.list(ctx, t.name)
	if err != nil {
		return err
	}
	if t.update(found, nil) {
		changed()
	}
	return s.client.watch(ctx, t.name, version, func() { s.reportState(t) }, func(found *configMap) {
		if t.update(found, nil) {
			changed()
		}
		s.reportState(t)
	})
}

// reportState sets the gauge, and logs when following a ConfigMap begins to fail or works again.
func (s *Source) reportState(t *tracked) {
	t.mu.Lock()
	defer t.mu.Unlock()
	name := zap.Stringer("configmap", t.name)
	switch {
	case t.err != nil && !t.warned:
		s.log.Warn("cannot follow a rules ConfigMap; its last content stays in force", name, zap.Error(t.err))
	case t.err == nil && t.warned:
		s.log.Info("following a rules ConfigMap again", name)
	}
	t.warned = t.err != nil
	if t.warned {
		t.watching.Set(0)
	} else {
		t.watching.Set(1)
	}
}

// update takes in what the API server said, and reports whether Read would now
// return something else.
func (t *tracked) update(found *configMap, err error) (changed bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if found == nil {
		if err == nil {
			err = errNotFound
		}
		changed = t.last == nil && (t.err == nil || t.err.Error() != err.Error()) || lacksMemory(err) != lacksMemory(t.err)
		t.err = err
		return changed
	}
	changed = t.last == nil || t.last.Metadata != found.Metadata || lacksMemory(t.err)
	t.memory.Force(found.cost()) // decoding it had room for more
	t.memory.Release(t.last.cost())
	t.last, t.err = found, nil
	return changed
}

func lacksMemory(err error) bool { return errors.As(err, new(*budget.ExceededError)) }

// content also fails while the ConfigMap does not fit in memory, so that its edit shows as refused.
func (t *tracked) content() (*configMap, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.last == nil || lacksMemory(t.err) {
		return nil, t.err
	}
	return t.last, nil
}
