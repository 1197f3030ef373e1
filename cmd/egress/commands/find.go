package commands

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"net/netip"
	"net/url"
	"slices"
	"time"

	"fastlet-egress/internal/spelling"
	"fastlet-egress/subjects/api/inspect"
	"fastlet-egress/subjects/state"
)

// place is a daemon that knows a sandbox.
type place struct {
	*daemon
	uid  string
	left time.Time // zero unless the sandbox has gone, and only its history is here
}

func (p place) gone() bool { return !p.left.IsZero() }

// find returns the daemon to ask about a sandbox, and what to call the sandbox there. Among
// several pods that is the pod which has the sandbox, or else the last one that had it.
func (ds *daemons) find(out *output, who string) (*daemon, string, error) {
	places, err := ds.findAll(out, who)
	if err != nil {
		return nil, "", err
	}
	switch bound := boundPlaces(places); len(bound) {
	case 0:
		last := lastLeft(places)
		if len(places) > 1 {
			out.notef("note: this is from %s, the last of its pods; --pod chooses another: %s", last.pod, listPlaces(places))
		}
		return last.daemon, last.uid, nil
	case 1:
		return bound[0].daemon, bound[0].uid, nil
	default:
		return nil, "", fmt.Errorf("%q is on %d pods; choose one with --pod: %s", who, len(bound), listPlaces(bound))
	}
}

func boundPlaces(places []place) []place { return slices.DeleteFunc(slices.Clone(places), place.gone) }

// findAll returns each daemon that has a sandbox or its history. A sandbox that has been paused and
// resumed has the same UID on two pods. A single daemon is not asked, since there is no choice.
func (ds *daemons) findAll(out *output, who string) ([]place, error) {
	all, err := ds.list(out)
	if err != nil {
		return nil, err
	}
	if len(all) == 1 {
		out.similarSubjects = func() []string {
			found, _ := all[0].search(out.cmd.Context(), who) // the command's own error matters more
			return found.Similar
		}
		return []place{{daemon: all[0], uid: who}}, nil
	}
	answers, err := askAll(out, ds, func(ctx context.Context, d *daemon) (searchResult, error) { return d.search(ctx, who) })
	if err != nil {
		return nil, err
	}
	var places []place
	var similar []string
	var conflict error
	for _, a := range answers {
		similar = append(similar, a.value.Similar...)
		conflict = cmp.Or(conflict, a.value.conflict)
		if a.value.UID != "" {
			places = append(places, place{a.daemon, a.value.UID, a.value.Left})
		}
	}
	_, err = netip.ParseAddr(who)
	isAddress := err == nil
	switch {
	case slices.ContainsFunc(places, func(p place) bool { return p.uid == who }):
	case conflict != nil:
		return nil, conflict
	case len(places) == 0:
		out.similarSubjects = func() []string { return spelling.Closest(who, similar) }
		return nil, refusal{http.StatusNotFound, fmt.Errorf("there is no subject with the UID, name or address %q on %s", who, count(len(answers), "pod"))}
	case (isAddress || ds.changes) && len(answers) < len(all):
		return nil, fmt.Errorf("%q may also be on a pod that did not answer; use a UID, or --pod: %s", who, listPlaces(places))
	}
	return oneSandbox(who, places)
}

// searchResult is what one daemon knows of a sandbox.
type searchResult struct {
	inspect.Match
	conflict error // several of the daemon's sandboxes have that name
}

func (d *daemon) search(ctx context.Context, who string) (searchResult, error) {
	match, err := call[inspect.Match](ctx, d, http.MethodGet, "find", url.Values{"subject": {who}})
	switch {
	case hasStatus(err, http.StatusNotFound): // as an older pod says it
		return searchResult{}, nil
	case hasStatus(err, http.StatusConflict):
		return searchResult{conflict: err}, nil
	}
	return searchResult{Match: match}, err
}

// oneSandbox keeps the places of the one sandbox that who stands for. As within a pod, a UID
// outranks a name, so that nobody can shield a sandbox by naming another after it, and a
// sandbox that is bound outranks those of the same name that have gone.
func oneSandbox(who string, places []place) ([]place, error) {
	uid, bound := who, boundPlaces(places)
	switch {
	case slices.ContainsFunc(places, func(p place) bool { return p.uid == who }):
	case len(bound) == 0:
		uid = lastLeft(places).uid
	case slices.ContainsFunc(bound, func(p place) bool { return p.uid != bound[0].uid }): // every pod gives out the same addresses
		return nil, severalSandboxes(who, bound)
	default:
		uid = bound[0].uid
	}
	places = slices.DeleteFunc(places, func(p place) bool { return p.uid != uid })
	if uid == state.PodUID && len(places) > 1 { // every sidecar's subject has this UID
		return nil, severalSandboxes(who, places)
	}
	return places, nil
}

func severalSandboxes(who string, places []place) error {
	return fmt.Errorf("%q stands for several sandboxes; use a UID, or --pod: %s", who, listPlaces(places))
}

func lastLeft(places []place) place {
	return slices.MaxFunc(places, func(a, b place) int { return a.left.Compare(b.left) })
}

func listPlaces(places []place) string {
	var texts []string
	for _, p := range places {
		texts = append(texts, p.uid+" on "+p.pod)
	}
	return listSome(texts)
}

func daemonsOf(places []place) (daemons []*daemon) {
	for _, p := range places {
		daemons = append(daemons, p.daemon)
	}
	return daemons
}
