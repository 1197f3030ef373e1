package commands

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"fastlet-egress/subjects/api/inspect"
)

func flowsCommand() *cobra.Command {
	var filter historyFilter
	cmd := &cobra.Command{
		Use:   "flows",
		Short: "Show who has sent how much to whom",
		Long: `Show the allowed flows, summed by sandbox, name, address, port and protocol, with
the most bytes sent first. Flows that are still open count too, and so do those of
sandboxes that have gone. With --json, each sum is one line.`,
		Example: `  egress flows --subject web-1 --since 1h
  egress flows --pool egress-pool --to 203.0.113.0/24`,
		Args: arguments(0, 0),
	}
	filter.declare(cmd)
	cmd.RunE = withOutput(func(out *output, _ []string) error {
		whom, query, err := filter.resolve(out)
		if err != nil {
			return err
		}
		pages, err := askEach(out, filter.daemons, whom, func(ctx context.Context, d *daemon) (inspect.FlowPage, error) {
			return call[inspect.FlowPage](ctx, d, http.MethodGet, "flows", query)
		})
		if err != nil {
			return err
		}
		if err := printFlows(out, filter.daemons, mergeFlows(pages)); err != nil {
			return err
		}
		noteMissingFlows(out, pages)
		return nil
	})
	return cmd
}

func mergeFlows(pages []answer[inspect.FlowPage]) (flows []answer[*inspect.Flow]) {
	for _, page := range pages {
		for i := range page.value.Flows {
			flows = append(flows, answer[*inspect.Flow]{daemon: page.daemon, value: &page.value.Flows[i]})
		}
	}
	slices.SortStableFunc(flows, func(a, b answer[*inspect.Flow]) int { return cmp.Compare(b.value.Sent, a.value.Sent) })
	return flows
}

func printFlows(out *output, ds *daemons, flows []answer[*inspect.Flow]) error {
	if out.json {
		for _, f := range flows {
			if err := out.encodeLine(withPod(f.daemon, f.value)); err != nil {
				return err
			}
		}
		return nil
	}
	if len(flows) == 0 {
		out.notef("No flows.")
		return nil
	}
	rows := ds.newTable("SUBJECT", "NAME", "ADDRESS", "PORT", "FLOWS", "SENT", "RECEIVED", "LAST")
	for _, a := range flows {
		f, address, port := a.value, "", a.value.Protocol
		if f.Address.IsValid() {
			address = f.Address.String()
		}
		if f.Port != 0 {
			port = fmt.Sprintf("%d/%s", f.Port, f.Protocol)
		}
		rows.addFrom(a.daemon, f.Subject, string(f.Name), address, port, fmt.Sprint(f.Flows), size(f.Sent), size(f.Received), clock(f.Last, time.TimeOnly))
	}
	out.table(rows)
	return nil
}

func noteMissingFlows(out *output, pages []answer[inspect.FlowPage]) {
	for _, page := range pages {
		for _, m := range page.value.Missing {
			out.notef("note: %s%s had more destinations than are kept; missing are %s, %s sent and %s received",
				m.Subject, page.onPod(), count(int(m.Flows), "flow"), size(m.Sent), size(m.Received))
		}
	}
}
