package inspect

import (
	"errors"
	"net/http"

	"fastlet-egress/subjects"
	"fastlet-egress/subjects/api"
)

func (p Parts) quarantine(_ http.ResponseWriter, r *http.Request, options api.Options) (Quarantine, error) {
	uid := r.PathValue("who")
	d, err := p.Registry.Find(uid)
	if err == nil {
		uid = d.UID
	} else if !errors.Is(err, subjects.ErrNotFound) { // an absent UID may have a record, or a marker file
		return Quarantine{}, err
	}
	switch closes := r.Method == http.MethodPut; {
	case closes && options.DryRun:
		err = p.Registry.CheckQuarantine(uid)
	case options.DryRun:
		err = p.Registry.CheckRelease(uid)
	case closes:
		err = p.Registry.Quarantine(uid)
	default:
		err = p.Registry.Release(r.Context(), uid)
	}
	reply := Quarantine{UID: uid, State: Absent, Remarks: options.Remarks()}
	if d, missing := p.Registry.Find(uid); missing == nil && d.UID == uid {
		reply.State = d.State
	}
	return reply, err
}
