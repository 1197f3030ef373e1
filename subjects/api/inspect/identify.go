package inspect

import (
	"errors"
	"fmt"
	"net/http"
	"slices"
	"time"

	"fastlet-egress/internal/events"
	"fastlet-egress/internal/spelling"
	"fastlet-egress/subjects"
	"fastlet-egress/subjects/api"
)

// Match says whether a daemon knows a sandbox.
type Match struct {
	UID  string    `json:"uid,omitempty"` // empty if it does not
	Left time.Time `json:"left,omitzero"` // set if the sandbox has gone, and only its history is kept

	// Similar has the UIDs and names that are most like one which was not found.
	Similar []string `json:"similar,omitempty"`
}

// identify returns the sandbox that is bound, or else the one that has gone and still has a history.
// A UID outranks a name even after its sandbox has gone, or naming another after it would hide its history.
func (p Parts) identify(who string) (Match, error) {
	if who == "" {
		return Match{}, api.Invalid("subject: required")
	}
	d, err := p.Registry.Find(who)
	if d.UID == who {
		return Match{UID: who}, nil
	}
	var named []events.Departure
	for _, gone := range p.Events.Departures() {
		if gone.UID == who {
			return Match{UID: who, Left: gone.Time.UTC()}, nil
		}
		if gone.Name != "" && (who == gone.Name || who == gone.Namespace+"/"+gone.Name) {
			named = append(named, gone)
		}
	}
	if !errors.Is(err, subjects.ErrNotFound) || len(named) == 0 {
		return Match{UID: d.UID}, err
	}
	// Jobs reuse names, and whoever asks by name means the last run.
	last := slices.MaxFunc(named, func(a, b events.Departure) int { return a.Time.Compare(b.Time) })
	return Match{UID: last.UID, Left: last.Time.UTC()}, nil
}

func (p Parts) find(r *http.Request) (Match, error) {
	who := r.FormValue("subject")
	found, err := p.identify(who)
	if !errors.Is(err, subjects.ErrNotFound) {
		return found, err
	}
	var known []string
	for _, d := range p.Registry.Describe() {
		known = append(known, d.UID, d.Name)
	}
	for _, gone := range p.Events.Departures() {
		known = append(known, gone.UID, gone.Name)
	}
	return Match{Similar: spelling.Closest(who, known)}, nil
}

// explainAbsence adds to the error for a subject that is not bound, if its history is still kept.
func (p Parts) explainAbsence(who string, err error) error {
	if found, _ := p.identify(who); errors.Is(err, subjects.ErrNotFound) && !found.Left.IsZero() {
		return fmt.Errorf("%w: it left at %s, and only events, flows and suggest still know it", err, found.Left.Format(time.RFC3339))
	}
	return err
}
