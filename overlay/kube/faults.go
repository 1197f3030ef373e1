package kube

import "fmt"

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
