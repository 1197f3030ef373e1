package commands

import (
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"fastlet-egress/subjects/api/inspect"
)

func explainCommand() *cobra.Command {
	var protocol, method string
	var files offline
	cmd := &cobra.Command{
		Use:   "explain UID HOST[:PORT]",
		Short: "Say whether a sandbox may reach a host, and why",
		Long: `Say what each layer makes of a new connection, which rule decides, and what would
change that. It also says if an audit rule would deny the connection. It grants
no lease, and resolves no name that is denied.

A sandbox's name or address serves as well as its UID; a sidecar's is "pod". HOST
is a name, an address or a URL, and the port is 443 unless given. If the host has
HTTP rules, they judge the URL's path and --method too.

With --rules or --policy it works from files, sends no packet, and takes no UID.

Exit status: 0 allowed, 1 denied, 2 error.`,
		Example: `  egress explain 172.30.0.7 pypi.org
  egress explain web-1 https://github.com/us/repo.git/git-receive-pack --method POST
  egress explain web-1 10.96.0.10:123 --protocol udp
  egress explain --rules ./rules --policy policy.json db.example:5432 --address 10.96.0.10`,
		Args: func(_ *cobra.Command, args []string) error {
			if len(args) == 2 || len(args) == 1 && files.chosen() {
				return nil
			}
			return errors.New("usage: egress explain UID HOST[:PORT], or HOST[:PORT] alone with --rules or --policy")
		},
	}
	ds := withDaemons(cmd)
	cmd.Flags().StringVar(&protocol, "protocol", string(inspect.TCP), "tcp, udp or icmp")
	cmd.Flags().StringVar(&method, "method", "", "the request's method, for HTTP rules (default GET for a URL)")
	files.declare(cmd)
	cmd.RunE = withOutput(func(out *output, args []string) error {
		text := args[len(args)-1]
		target, err := inspect.ParseTarget(text, protocol)
		if err != nil {
			return err
		}
		if target, err = target.WithMethod(method); err != nil {
			return err
		}
		var e inspect.Explanation
		d := new(daemon)
		switch {
		case files.chosen() && ds.remote():
			return errors.New("--rules and --policy work from files, and ask no pod")
		case files.chosen():
			e, err = files.explain(out, target)
		case cmd.Flags().Changed("address") || cmd.Flags().Changed("mode") || cmd.Flags().Changed("profile"):
			return errors.New("--address, --mode and --profile need --rules or --policy")
		default:
			var uid string
			if d, uid, err = ds.find(out, args[0]); err != nil {
				return err
			}
			query := url.Values{"subject": {uid}, "target": {text}, "protocol": {protocol}, "method": {method}}
			e, err = call[inspect.Explanation](cmd.Context(), d, http.MethodGet, "explain", query)
		}
		if err != nil {
			return err
		}
		return reportExplanation(out, ds, d, e)
	})
	return cmd
}

func reportExplanation(out *output, ds *daemons, d *daemon, e inspect.Explanation) error {
	if !out.json {
		printExplanation(out, e)
		printConclusion(out, ds, e)
	} else if err := out.encode(withPod(d, e)); err != nil {
		return err
	}
	switch {
	case e.Error != "":
		return errors.New(Printable(e.Error))
	case !e.Allowed:
		return errNegativeAnswer
	}
	return nil
}

func verdictWord(allowed bool) string {
	if allowed {
		return "allowed"
	}
	return "denied"
}

func printExplanation(out *output, e inspect.Explanation) {
	flow := e.Host
	if e.Port != 0 {
		flow = net.JoinHostPort(e.Host, strconv.Itoa(int(e.Port)))
	}
	if e.Method != "" {
		flow = fmt.Sprintf("%s %s at %s", e.Method, e.Path, flow)
	}
	flow += " over " + string(e.Protocol)
	if e.Subject != "" {
		flow += " from " + e.Subject
	}
	if e.Error != "" {
		out.paragraph("failed", flow)
	} else {
		out.paragraph(verdictWord(e.Allowed), flow+", by "+e.Rule)
	}

	layers := newTable("LAYER", "VERDICT", "RULE", "WHY")
	add := func(l inspect.Layer) {
		if l.Verdict == inspect.None {
			l.Verdict = ""
		}
		layers.add(string(l.Name), string(l.Verdict), l.Rule, l.Detail)
	}
	for _, layer := range e.Layers {
		add(layer)
	}
	for _, path := range e.Paths {
		addrs := "any public address"
		if len(path.Addresses) > 0 {
			addrs = list(path.Addresses)
		}
		for i, layer := range path.Layers {
			if i == 0 {
				layer.Detail = fmt.Sprintf("%s: %s", addrs, layer.Detail)
			}
			add(layer)
		}
		if len(e.Paths) > 1 {
			layers.add("=", verdictWord(path.Allowed), path.Rule, addrs)
		}
	}
	out.linef("")
	out.wrappedTable(layers)
}

func printConclusion(out *output, ds *daemons, e inspect.Explanation) {
	if len(e.Notes) > 0 || e.Change != "" || e.WouldDeny != "" {
		out.linef("")
	}
	if e.WouldDeny != "" {
		out.paragraph("warning", e.WouldDeny+" would deny it, once that rule is enforced")
	}
	for _, note := range e.Notes {
		out.paragraph("", note)
	}
	printAdvice(out, ds, e.Decision)
}

// printAdvice keeps the command on one line, so that it can be copied.
func printAdvice(out *output, ds *daemons, decision inspect.Decision) {
	switch {
	case decision.Change == "":
	case decision.Allowed:
		out.paragraph("To deny it", decision.Change)
	default:
		out.paragraph("To allow it", decision.Change)
	}
	if decision.Command == "" {
		return
	}
	// Flags go last, unless "--" ends them.
	command, operands := decision.Command, ""
	if words := strings.SplitN(command, " ", 4); len(words) == 4 && strings.HasPrefix(words[3], "-- ") {
		command, operands = strings.Join(words[:3], " "), " "+words[3]
	}
	// The command has to reach the same daemon. A token is never printed.
	for _, name := range []string{"http-addr", "pool", "selector", "pod", "namespace", "all-namespaces", "container", "context", "kubeconfig"} {
		if ds.flags.Changed(name) {
			command += " " + inspect.ShellWord("--"+name+"="+ds.flags.Lookup(name).Value.String())
		}
	}
	out.linef("")
	out.linef("  %s%s", command, operands)
}
