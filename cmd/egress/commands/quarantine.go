package commands

import (
	"cmp"
	"context"
	"errors"
	"net/http"
	"net/url"
	"slices"

	"github.com/spf13/cobra"

	"fastlet-egress/subjects/api/inspect"
)

// quarantiner begins a quarantine with PUT, and ends one with DELETE.
type quarantiner struct {
	*daemons
	method string
	dryRun bool
}

func quarantineCommand() *cobra.Command {
	return quarantineRouteCommand(http.MethodPut, &cobra.Command{
		Use:   "quarantine UID",
		Short: "Cut a sandbox off, whatever its policy",
		Long: `Cut a sandbox off and end its open flows. It stays closed through policy changes,
rebinds and restarts of egress, until "egress release". With --pool, it is closed on
every pod that has it.`,
	})
}

func releaseCommand() *cobra.Command {
	return quarantineRouteCommand(http.MethodDelete, &cobra.Command{
		Use:   "release UID",
		Short: "End a sandbox's quarantine",
		Long:  "End a sandbox's quarantine. Its current policy comes into force, with no leases.",
	})
}

func quarantineRouteCommand(method string, cmd *cobra.Command) *cobra.Command {
	q := &quarantiner{daemons: withDaemons(cmd), method: method}
	q.changes = true
	cmd.Flags().BoolVar(&q.dryRun, "dry-run", false, "only say which sandbox is meant")
	cmd.Args = arguments(1, 1)
	cmd.RunE = withOutput(q.run)
	return cmd
}

func (q *quarantiner) run(out *output, args []string) error {
	places, notFound := q.findAll(out, args[0])
	if notFound != nil && !hasStatus(notFound, http.StatusNotFound) {
		return notFound
	}
	whom, uid := daemonsOf(places), args[0]
	if notFound == nil {
		uid = places[0].uid
	} else {
		// A pod may hold a record or a marker file for a UID that is not bound, which no search finds.
		whom = slices.DeleteFunc(slices.Clone(q.listed), func(d *daemon) bool { return out.failures[d.pod] != nil })
	}
	query := url.Values{}
	if q.dryRun {
		query.Set("dryRun", "true")
	}
	answers, err := askEach(out, q.daemons, whom, func(ctx context.Context, d *daemon) (*inspect.Quarantine, error) {
		reply, err := call[*inspect.Quarantine](ctx, d, q.method, subjectPath(uid)+"/quarantine", query)
		if hasStatus(err, http.StatusNotFound) && len(whom) > 1 {
			return nil, nil
		}
		return reply, err
	})
	if err != nil {
		return err
	}
	answers = slices.DeleteFunc(answers, func(a answer[*inspect.Quarantine]) bool { return a.value == nil })
	if len(answers) == 0 {
		return cmp.Or(notFound, errors.New("no pod that has answered has the sandbox now"))
	}
	for _, a := range answers {
		if err := q.report(out, a.daemon, *a.value); err != nil {
			return err
		}
	}
	return nil
}

func (q *quarantiner) report(out *output, d *daemon, reply inspect.Quarantine) error {
	if out.json {
		return out.encode(withPod(d, reply))
	}
	who := reply.UID + d.onPod()
	switch {
	case q.dryRun:
		out.linef("%s is %s; this dry run has changed nothing", who, reply.State)
	case reply.State == inspect.Absent && q.method == http.MethodPut:
		out.linef("%s is not bound now, and will be quarantined when it is", who)
	default:
		out.linef("%s is %s", who, reply.State)
	}
	return nil
}
