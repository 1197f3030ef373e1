package commands

import (
	"errors"
	"fmt"
	"net/url"
	"time"

	"github.com/spf13/cobra"

	"fastlet-egress/internal/events"
	"fastlet-egress/subjects/api/inspect"
)

// historyFilter is the flags that "events" and "flows" share.
type historyFilter struct {
	*daemons
	subject, to, since string
}

func (f *historyFilter) declare(cmd *cobra.Command) {
	f.daemons = withDaemons(cmd)
	cmd.Flags().StringVar(&f.subject, "subject", "", "only this sandbox: a UID, a name or an address; also one that has gone")
	cmd.Flags().StringVar(&f.to, "to", "", "only this name, *.wildcard, address or range, with or without :PORT")
	cmd.Flags().StringVar(&f.since, "since", "", "only the last 10m, 2h or 1d, or from a time such as 2026-03-04T05:06:07Z")
}

// resolve returns the daemons to ask, and the query. It checks the flags before any pod is troubled.
func (f *historyFilter) resolve(out *output) ([]*daemon, url.Values, error) {
	query := url.Values{}
	for name, value := range map[string]string{"subject": f.subject, "to": f.to, "since": f.since} {
		if value != "" {
			query.Set(name, value)
		} else if f.flags.Changed(name) {
			return nil, nil, errors.New("--" + name + " is empty")
		}
	}
	if _, err := events.ParseTo(f.to); err != nil {
		return nil, nil, fmt.Errorf("--to: %w", err)
	}
	if _, err := inspect.ParseSince(f.since, time.Now()); err != nil {
		return nil, nil, fmt.Errorf("--since: %w", err)
	}
	if f.subject == "" {
		all, err := f.list(out)
		return all, query, err
	}
	places, err := f.findAll(out, f.subject)
	if err != nil {
		return nil, nil, err
	}
	query.Set("subject", places[0].uid)
	return daemonsOf(places), query, nil
}

// clock writes a time with the given layout, and with its date unless that is today.
func clock(t time.Time, layout string) string {
	t = t.Local()
	if t.Format(time.DateOnly) != time.Now().Format(time.DateOnly) {
		layout = "Jan 2 " + layout
	}
	return t.Format(layout)
}

// onPod returns " on POD", or nothing for the daemon on this machine.
func (d *daemon) onPod() string {
	if d.pod == "" {
		return ""
	}
	return " on " + d.pod
}
