package configs

import (
	"bytes"
	"errors"
	"fmt"
	"maps"
	"slices"
)

// Fleet is the configs of one revision of the operator's rules.
type Fleet struct{ configs map[string]Config }

// ParseFleet reads documents by id. Its error names every key at fault.
func ParseFleet(documents map[string][]byte) (Fleet, error) {
	fleet := Fleet{map[string]Config{}}
	var errs []error
	for _, id := range slices.Sorted(maps.Keys(documents)) {
		c, err := Parse(id, documents[id])
		if err != nil {
			errs = append(errs, fmt.Errorf("config.%s.json: %w", id, err))
		}
		c.ReadOnly = true
		fleet.configs[id] = c.uncompiled()
	}
	if len(errs) > 0 {
		return Fleet{}, errors.Join(errs...)
	}
	return fleet, nil
}

// FleetParser parses one revision of the operator's configs after another, and reuses the
// configs whose documents have not changed. The zero value is ready. One goroutine may use it.
type FleetParser struct {
	documents map[string][]byte // of the last good revision
	fleet     Fleet
}

// Parse is like ParseFleet. The documents must not change afterwards.
func (p *FleetParser) Parse(documents map[string][]byte) (Fleet, error) {
	changed := maps.Clone(documents)
	maps.DeleteFunc(changed, func(id string, document []byte) bool {
		last, known := p.documents[id]
		return known && bytes.Equal(last, document)
	})
	fleet, err := ParseFleet(changed)
	if err != nil {
		return Fleet{}, err
	}
	for id := range documents {
		if _, parsed := changed[id]; !parsed {
			fleet.configs[id] = p.fleet.configs[id]
		}
	}
	p.documents, p.fleet = documents, fleet
	return fleet, nil
}
