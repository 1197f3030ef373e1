package commands

import (
	"context"
	"fmt"
	"net/http"
	"path"
	"strconv"
	"time"

	"github.com/spf13/cobra"

	"fastlet-egress/subjects/api/inspect"
)

func subjectsCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "subjects [UID]",
		Short: "List the sandboxes, or show one with its policy and leases",
		Long: `List the sandboxes that egress knows, with the totals of their traffic, or show one
with its policy and leases. A sandbox's name or address serves as well as its UID.`,
		Args: arguments(0, 1),
	}
	ds := withDaemons(cmd)
	cmd.RunE = withOutput(func(out *output, args []string) error {
		if len(args) == 0 {
			return listSubjects(out, ds)
		}
		return showSubject(out, ds, args[0])
	})
	return cmd
}

func listSubjects(out *output, ds *daemons) error {
	answers, err := askAll(out, ds, func(ctx context.Context, d *daemon) (inspect.SubjectList, error) {
		return call[inspect.SubjectList](ctx, d, http.MethodGet, "subjects", nil)
	})
	if err != nil {
		return err
	}
	all := []fromPod[inspect.Subject]{}
	rows := ds.newTable("UID", "NAME", "STATE", "ADDRESS", "REVISION", "LEASES", "LOOKUPS", "DENIALS", "DROPS SEEN", "FLOWS", "SENT", "RECEIVED")
	for _, a := range answers {
		for _, s := range a.value.Subjects {
			all = append(all, withPod(a.daemon, s))
			rows.addFrom(a.daemon, subjectRow(s)...)
		}
	}
	switch {
	case out.json:
		return out.encode(map[string][]fromPod[inspect.Subject]{"subjects": all})
	case len(all) == 0:
		out.notef("No sandbox is bound.")
	default:
		out.table(rows)
	}
	return nil
}

func subjectRow(s inspect.Subject) []string {
	c := s.Counters
	row := []string{
		s.UID, s.Name, string(s.State), s.Address.String(), fmt.Sprint(s.Revision), strconv.Itoa(s.LeaseCount),
		fmt.Sprint(c.Lookups), fmt.Sprint(c.DeniedLookups + c.DeniedConnections), fmt.Sprint(c.DropsSeen),
	}
	if s.Traffic == nil { // an older pod does not count it
		return append(row, "", "", "")
	}
	return append(row, fmt.Sprint(s.Traffic.Flows), size(s.Traffic.Sent), size(s.Traffic.Received))
}

func showSubject(out *output, ds *daemons, who string) error {
	d, uid, err := ds.find(out, who)
	if err != nil {
		return err
	}
	s, err := call[inspect.SubjectDetail](out.cmd.Context(), d, http.MethodGet, subjectPath(uid), nil)
	switch {
	case err != nil:
		return err
	case out.json:
		return out.encode(withPod(d, s))
	}
	printSubject(out, d, s)
	return nil
}

func printSubject(out *output, d *daemon, s inspect.SubjectDetail) {
	c := s.Counters
	facts := newTable("UID", s.UID)
	if s.Name != "" {
		facts.add("Name", path.Join(s.Namespace, s.Name))
	}
	if d.pod != "" {
		facts.add("Pod", d.pod)
	}
	facts.add("State", string(s.State))
	address, revision := s.Address.String(), fmt.Sprint(s.Revision)
	if s.Device != "" {
		address += " on " + s.Device
	}
	if s.Sealed {
		revision += ", sealed"
	}
	if s.Degraded {
		revision += ", degraded: the stored policy could not be read"
	}
	facts.add("Address", address)
	facts.add("Revision", revision)
	facts.add("Policy", string(s.Policy))
	facts.add("Lookups", fmt.Sprintf("%d, %d denied", c.Lookups, c.DeniedLookups))
	if s.Proxied || c.Connections > 0 {
		facts.add("Proxied", fmt.Sprintf("%d, %d denied", c.Connections, c.DeniedConnections))
	}
	facts.add("Drops seen", fmt.Sprint(c.DropsSeen))
	if t := s.Traffic; t != nil {
		facts.add("Flows", fmt.Sprintf("%d, %s sent, %s received", t.Flows, size(t.Sent), size(t.Received)))
	}
	out.table(facts)
	for _, warning := range s.Warnings {
		out.labelled("warning", "%s", warning)
	}

	if len(s.Leases) == 0 {
		return
	}
	leases := newTable("LEASE", "OPENS", "LEFT", "NAMES")
	for _, l := range s.Leases {
		opens := string(l.Opens)
		if l.Opens == inspect.OpensPorts {
			opens = "tcp " + l.Ports
		}
		leases.add(l.Address.String(), opens, (time.Duration(l.SecondsLeft) * time.Second).String(), list(l.Names))
	}
	out.linef("")
	out.table(leases)
}
