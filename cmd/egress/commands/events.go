package commands

import (
	"cmp"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"fastlet-egress/internal/background"
	"fastlet-egress/internal/events"
	"fastlet-egress/subjects/api/inspect"
)

// followPeriod is how often --follow polls. With polling, a stalled client cannot
// hold up the daemon.
const followPeriod = 200 * time.Millisecond

type eventReader struct {
	*daemon
	subject        string
	follow, denied bool
	tail           uint16
	rows           *table
}

func eventsCommand() *cobra.Command {
	var r eventReader
	cmd := &cobra.Command{
		Use:   "events",
		Short: "Show recent lookups, proxy verdicts, HTTP requests and dropped packets",
		Long: `Show recent lookups, proxy verdicts, HTTP requests that a rule judged or that got
a credential, and samples of dropped packets, each with the rule that decided.
With --json, each event is one line.`,
		Example: "  egress events --follow --denied --subject web-1",
		Args:    arguments(0, 0),
		RunE:    withOutput(r.run),
	}
	r.daemon = withDaemon(cmd)
	cmd.Flags().BoolVarP(&r.follow, "follow", "f", false, "go on until interrupted")
	cmd.Flags().StringVar(&r.subject, "subject", "", "only this sandbox: a UID, a name or an address")
	cmd.Flags().BoolVar(&r.denied, "denied", false, "only what was denied")
	cmd.Flags().Uint16Var(&r.tail, "tail", 50, "how many denials, and how many others, to show of each sandbox's past; 0 for all")
	return cmd
}

func (r *eventReader) run(out *output, _ []string) error {
	query := url.Values{"denied": {strconv.FormatBool(r.denied)}, "tail": {fmt.Sprint(r.tail)}}
	if out.cmd.Flags().Changed("subject") {
		query.Set("subject", r.subject)
	}
	page, err := call[inspect.EventPage](out.cmd.Context(), r.daemon, http.MethodGet, "events", query)
	if err != nil {
		return err
	}
	r.rows = newTable("TIME", "SUBJECT", "KIND", "VERDICT", "RULE", "TARGET", "DETAIL")
	if err := r.print(out, page.Events); err != nil || !r.follow {
		if len(page.Events) == 0 && !out.json {
			out.notef("No events.")
		}
		return err
	}
	if query.Del("tail"); page.Subject != "" {
		query.Set("subject", page.Subject) // an address may pass to another sandbox
	}
	return r.keepReading(out, query, page.Cursor)
}

// keepReading polls until it is interrupted, and goes on across a restart of the daemon.
func (r *eventReader) keepReading(out *output, query url.Values, cursor uint64) error {
	ctx, unreachable := out.cmd.Context(), false
	for {
		background.Sleep(ctx, followPeriod)
		query.Set("after", fmt.Sprint(cursor))
		page, err := call[inspect.EventPage](ctx, r.daemon, http.MethodGet, "events", query)
		switch {
		case ctx.Err() != nil:
			return nil //nolint:nilerr // an interrupt is how --follow is meant to end
		case errors.Is(err, errUnavailable):
			if !unreachable {
				out.notef("egress does not answer; waiting for it")
			}
			unreachable = true
			continue
		case err != nil:
			return err
		}
		for _, uid := range page.Missed {
			out.notef("some events of %s came too fast to be shown", cmp.Or(uid, "unknown sources"))
		}
		if err := r.print(out, page.Events); err != nil {
			return err
		}
		cursor, unreachable = page.Cursor, false
	}
}

func (r *eventReader) print(out *output, page []events.Event) error {
	for _, e := range page {
		if !out.json {
			r.rows.add(eventRow(e)...)
		} else if err := out.encodeLine(e); err != nil {
			return err
		}
	}
	if len(page) > 0 && !out.json {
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
		if target = e.Destination.String(); e.Destination.Port() == 0 {
			target = e.Destination.Addr().String()
		}
		if target += " " + e.Protocol; !e.Destination.IsValid() {
			target = ""
		}
		note(e.Name != "", string(e.Name))
	}
	if e.Allowed && e.Error != "" {
		verdict = "failed"
	}
	note(len(e.Addrs) > 0, list(e.Addrs))
	note(e.MoreAddrs > 0, fmt.Sprintf("and %d more", e.MoreAddrs))
	note(verdict == "allowed" && len(e.Addrs) == 0 && (e.Type == "A" || e.Type == "AAAA"), "no address")
	note(e.SearchList, "search list")
	note(e.Incidental, "incidental, so not counted as a denial")
	note(e.Error != "", e.Error)
	return []string{
		e.Time.Local().Format("15:04:05.000"), cmp.Or(e.Subject, "("+e.Source.String()+")"), string(e.Kind), verdict, e.Rule, target, strings.Join(details, "; "),
	}
}
