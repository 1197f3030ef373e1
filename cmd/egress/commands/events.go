package commands

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"fastlet-egress/internal/events"
	"fastlet-egress/subjects/api/inspect"
)

type eventReader struct {
	historyFilter
	follow, denied, wouldDeny bool
	tail                      uint16
	rows                      *table
}

func eventsCommand() *cobra.Command {
	var r eventReader
	cmd := &cobra.Command{
		Use:   "events",
		Short: "Show recent lookups, proxy verdicts, HTTP requests, dropped packets and audit hits",
		Long: `Show recent lookups, proxy verdicts, HTTP requests that a rule judged or that got
a credential, and samples of dropped packets, each with the rule that decided.
The verdict "would-deny" marks what was allowed, and what an audit rule would deny.
With --json, each event is one line.`,
		Example: `  egress events --follow --denied --subject web-1
  egress events --pool egress-pool --would-deny --since 1h
  egress events --to '*.example.com:443'`,
		Args: arguments(0, 0),
		RunE: withOutput(r.run),
	}
	r.declare(cmd)
	cmd.Flags().BoolVarP(&r.follow, "follow", "f", false, "go on until interrupted")
	cmd.Flags().BoolVar(&r.denied, "denied", false, "only what was denied")
	cmd.Flags().BoolVar(&r.wouldDeny, "would-deny", false, "only what an audit rule would deny; with --denied, both")
	cmd.Flags().Uint16Var(&r.tail, "tail", 50, "how many denials, and how many others, to show of each sandbox's past; 0 for all, as with --since")
	return cmd
}

func (r *eventReader) run(out *output, _ []string) error {
	whom, query, err := r.resolve(out)
	if err != nil {
		return err
	}
	if r.since != "" && !r.flags.Changed("tail") {
		r.tail = 0
	}
	query.Set("denied", strconv.FormatBool(r.denied))
	query.Set("tail", fmt.Sprint(r.tail))
	if r.wouldDeny {
		query.Set("wouldDeny", "true")
	}
	r.rows = r.newTable("TIME", "SUBJECT", "KIND", "VERDICT", "RULE", "TARGET", "DETAIL")
	if r.follow {
		return r.followAll(out, whom, query)
	}
	pages, err := r.readPast(out, whom, query)
	if err == nil && !out.json && !slices.ContainsFunc(pages, func(p eventPage) bool { return len(p.value.Events) > 0 }) {
		out.notef("No events.")
	}
	return err
}

type eventPage = answer[inspect.EventPage]

// readPast prints the events that the daemons have kept, and returns their pages.
func (r *eventReader) readPast(out *output, whom []*daemon, query url.Values) ([]eventPage, error) {
	pages, err := askEach(out, r.daemons, whom, func(ctx context.Context, d *daemon) (inspect.EventPage, error) {
		return call[inspect.EventPage](ctx, d, http.MethodGet, "events", query)
	})
	if err != nil {
		return nil, err
	}
	if err := r.print(out, pages...); err != nil {
		return nil, err
	}
	// Somebody who asks for a period or a destination takes the answer to be complete.
	if r.since != "" || r.to != "" {
		var cut []string
		for _, page := range pages {
			for _, uid := range page.value.Missed {
				cut = append(cut, subjectOrUnknown(uid)+page.onPod())
			}
		}
		if len(cut) > 0 {
			out.notef("note: older events of %s are not shown; \"egress flows\" keeps destinations for longer", listSome(cut))
		}
	}
	return pages, nil
}

func subjectOrUnknown(uid string) string { return cmp.Or(uid, "unknown sources") }

// print merges the events of several daemons by time.
func (r *eventReader) print(out *output, pages ...eventPage) error {
	var all []answer[*events.Event]
	for _, page := range pages {
		for i := range page.value.Events {
			all = append(all, answer[*events.Event]{daemon: page.daemon, value: &page.value.Events[i]})
		}
	}
	if len(pages) > 1 {
		slices.SortStableFunc(all, func(a, b answer[*events.Event]) int { return a.value.Time.Compare(b.value.Time) })
	}
	for _, e := range all {
		if !out.json {
			r.rows.addFrom(e.daemon, eventRow(*e.value)...)
		} else if err := out.encodeLine(withPod(e.daemon, e.value)); err != nil {
			return err
		}
	}
	if len(all) > 0 && !out.json {
		out.table(r.rows)
	}
	return out.to.Flush()
}

func eventRow(e events.Event) []string {
	verdict, target := verdictWord(e.Allowed), cmp.Or(string(e.Name), ".")
	var details []string
	note := func(holds bool, text string) {
		if holds {
			details = append(details, text)
		}
	}
	switch e.Kind {
	case events.Lookup:
		target += " " + e.Type
	case events.Request:
		target = e.Method + " " + string(e.Name) + e.Path
		note(e.Status != 0, fmt.Sprint("status ", e.Status))
		note(len(e.Bindings) > 0, "bindings "+list(e.Bindings))
	default:
		target = destinationOf(e)
		note(e.Name != "", string(e.Name))
	}
	rule := e.Rule
	if e.WouldDeny != "" {
		verdict, rule = "would-deny", e.WouldDeny
		note(e.Rule != "" && e.Rule != e.WouldDeny, "allowed by "+e.Rule) // an open flow's event names only the audit rule
	} else if e.Allowed && e.Error != "" {
		verdict = "failed"
	}
	note(len(e.Addrs) > 0, list(e.Addrs))
	note(e.MoreAddrs > 0, fmt.Sprintf("and %d more", e.MoreAddrs))
	note(verdict == "allowed" && len(e.Addrs) == 0 && (e.Type == "A" || e.Type == "AAAA"), "no address")
	note(e.SearchList, "search list")
	note(e.Incidental, "incidental, so not counted as a denial")
	note(e.Error != "", e.Error)
	return []string{
		clock(e.Time, "15:04:05.000"), cmp.Or(e.Subject, "("+e.Source.String()+")"), string(e.Kind), verdict, rule, target, strings.Join(details, "; "),
	}
}

func destinationOf(e events.Event) string {
	switch {
	case !e.Destination.IsValid():
		return ""
	case e.Destination.Port() == 0:
		return e.Destination.Addr().String() + " " + e.Protocol
	}
	return e.Destination.String() + " " + e.Protocol
}
