package commands

import (
	"context"
	"fmt"
	"net/http"
	"slices"

	"fastlet-egress/subjects/api/inspect"
	"fastlet-egress/subjects/state"
)

// place is a daemon that knows a sandbox.
type place struct {
	*daemon
	uid  string
	gone bool // only its history is left
}

// find returns the daemon to ask about a sandbox, and what to call the sandbox there.
// Among several pods that is the pod which has the sandbox, or else its history.
func (ds *daemons) find(out *output, who string) (*daemon, string, error) {
	places, err := ds.findAll(out, who)
	if err != nil {
		return nil, "", err
	}
	if bound := slices.DeleteFunc(slices.Clone(places), func(p place) bool { return p.gone }); len(bound) > 0 {
		places = bound
	}
	if len(places) > 1 {
		return nil, "", fmt.Errorf("%q is on %d pods; choose one with --pod: %s", who, len(places), listPlaces(places))
	}
	return places[0].daemon, places[0].uid, nil
}

// findAll returns each daemon that has a sandbox or its history. A sandbox that has been
// paused and resumed has the same UID on two pods. If there is only one daemon, it is not asked.
func (ds *daemons) findAll(out *output, who string) ([]place, error) {
	all, err := ds.list(out)
	if err != nil {
		return nil, err
	}
	if len(all) == 1 {
		return []place{{daemon: all[0], uid: who}}, nil
	}
	answers, err := askAll(out, ds, func(ctx context.Context, d *daemon) (inspect.Subject, error) {
		s, err := call[inspect.Subject](ctx, d, http.MethodGet, subjectPath(who), nil)
		if hasStatus(err, http.StatusNotFound) {
			err = nil
		}
		return s, err
	})
	if err != nil {
		return nil, err
	}
	var places []place
	for _, a := range answers {
		if a.value.UID != "" {
			places = append(places, place{daemon: a.daemon, uid: a.value.UID})
		}
	}
	if len(places) == 0 {
		return nil, refusal{http.StatusNotFound, fmt.Errorf("there is no subject with the UID, name or address %q on %s", who, count(len(answers), "pod"))}
	}
	return oneSandbox(who, places)
}

// oneSandbox keeps the places of the one sandbox that who stands for. As within a pod, a UID
// outranks a name, so that nobody can shield a sandbox by naming another after it.
func oneSandbox(who string, places []place) ([]place, error) {
	if slices.ContainsFunc(places, func(p place) bool { return p.uid == who }) {
		places = slices.DeleteFunc(places, func(p place) bool { return p.uid != who })
	}
	// Every pod gives out the same addresses, and every sidecar's subject has the same UID.
	uid := places[0].uid
	if len(places) > 1 && (uid == state.PodUID || slices.ContainsFunc(places, func(p place) bool { return p.uid != uid })) {
		return nil, fmt.Errorf("%q stands for several sandboxes; use a UID, or --pod: %s", who, listPlaces(places))
	}
	return places, nil
}

func listPlaces(places []place) string {
	const listed = 5
	var texts []string
	for _, p := range places[:min(len(places), listed)] {
		texts = append(texts, p.uid+" on "+p.pod)
	}
	if len(places) > listed {
		texts = append(texts, fmt.Sprintf("and %d more", len(places)-listed))
	}
	return list(texts)
}
