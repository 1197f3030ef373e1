package commands

import (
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
		Long: `List the sandboxes that egress knows, or show one with its policy and leases.
A sandbox's name or address serves as well as its UID.`,
		Args: arguments(0, 1),
	}
	d := withDaemon(cmd)
	cmd.RunE = withOutput(func(out *output, args []string) error {
		if len(args) == 0 {
			return show(out, d, http.MethodGet, "subjects", printSubjects)
		}
		return show(out, d, http.MethodGet, subjectPath(args[0]), printSubject)
	})
	return cmd
}

func show[T any](out *output, d *daemon, method, path string, printText func(*output, T)) error {
	reply, err := call[T](out.cmd.Context(), d, method, path, nil)
	switch {
	case err != nil:
		return err
	case out.json:
		return out.encode(reply)
	}
	printText(out, reply)
	return nil
}

func printSubjects(out *output, all inspect.SubjectList) {
	if len(all.Subjects) == 0 {
		out.notef("No sandbox is bound.")
		return
	}
	rows := newTable("UID", "NAME", "STATE", "ADDRESS", "REVISION", "LEASES", "LOOKUPS", "DENIALS", "DROPS SEEN")
	for _, s := range all.Subjects {
		c := s.Counters
		rows.add(s.UID, s.Name, string(s.State), s.Address.String(), fmt.Sprint(s.Revision), strconv.Itoa(s.LeaseCount),
			fmt.Sprint(c.Lookups), fmt.Sprint(c.DeniedLookups+c.DeniedConnections), fmt.Sprint(c.DropsSeen))
	}
	out.table(rows)
}

func printSubject(out *output, s inspect.SubjectDetail) {
	c := s.Counters
	facts := newTable("UID", s.UID)
	if s.Name != "" {
		facts.add("Name", path.Join(s.Namespace, s.Name))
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

func quarantineCommand() *cobra.Command {
	return quarantineRouteCommand(http.MethodPut, &cobra.Command{
		Use:   "quarantine UID",
		Short: "Cut a sandbox off, whatever its policy",
		Long: `Cut a sandbox off and end its open flows. It stays closed through policy changes,
rebinds and restarts of egress, until "egress release".`,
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
	d := withDaemon(cmd)
	cmd.Args = arguments(1, 1)
	cmd.RunE = withOutput(func(out *output, args []string) error {
		return show(out, d, method, subjectPath(args[0])+"/quarantine", func(out *output, q inspect.Quarantine) {
			if q.State == inspect.Absent && method == http.MethodPut {
				out.linef("%s is not bound now, and will be quarantined when it is", q.UID)
			} else {
				out.linef("%s is %s", q.UID, q.State)
			}
		})
	})
	return cmd
}
