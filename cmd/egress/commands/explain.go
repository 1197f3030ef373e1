package commands

import (
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"strconv"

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
change that. It grants no lease, and resolves no name that is denied.

A sandbox's name or address serves as well as its UID; a sidecar's is "pod". HOST
is a name, an address or a URL, and the port is 443 unless given. If the host has
HTTP rules, they judge the URL's path and --method too.

With --rules or --policy it works from files, sends no packet, and takes no UID.

Exit status: 0 allowed, 1 denied, 2 error.`,
		Example: `  egress explain 172.30.0.7 pypi.org
  egress explain web-1 https://github.com/us/repo.git/git-receive-pack --method POST
  egress explain web-1 10.96.0.10:123 --protocol udp
  egress explain --rules ./rules --policy policy.json db.example:5432 --address 10.96.0.10`,
		Args: arguments(1, 2),
	}
	d := withDaemon(cmd)
	cmd.Flags().StringVar(&protocol, "protocol", string(inspect.TCP), "tcp, udp or icmp")
	cmd.Flags().StringVar(&method, "method", "", "the request's method, for HTTP rules (default GET for a URL)")
	files.declare(cmd)
	cmd.RunE = withOutput(func(out *output, args []string) error {
		text := args[len(args)-1]
		target, err := inspect.ParseTarget(text, protocol)
		if err == nil {
			target, err = target.WithMethod(method)
		}
		var e inspect.Explanation
		switch {
		case len(args) == 1 && !files.chosen():
			return errors.New("usage: egress explain UID HOST[:PORT], or HOST[:PORT] alone with --rules or --policy")
		case err != nil:
		case files.chosen():
			e, err = files.explain(out, target)
		case cmd.Flags().Changed("address") || cmd.Flags().Changed("mode") || cmd.Flags().Changed("profile"):
			return errors.New("--address, --mode and --profile need --rules or --policy")
		default:
			query := url.Values{"subject": {args[0]}, "target": {text}, "protocol": {protocol}, "method": {method}}
			e, err = call[inspect.Explanation](cmd.Context(), d, http.MethodGet, "explain", query)
		}
		if err != nil {
			return err
		}
		return reportExplanation(out, e)
	})
	return cmd
}

func reportExplanation(out *output, e inspect.Explanation) error {
	if !out.json {
		printExplanation(out, e)
	} else if err := out.encode(e); err != nil {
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
	if flow += " over " + string(e.Protocol); e.Subject != "" {
		flow += " from " + e.Subject
	}
	if e.Error != "" {
		out.labelled("failed", "%s", flow)
	} else {
		out.labelled(verdictWord(e.Allowed), "%s, by %s", flow, e.Rule)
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
	out.table(layers)

	if len(e.Notes) > 0 || e.Change != "" {
		out.linef("")
	}
	for _, note := range e.Notes {
		out.linef("%s", note)
	}
	if e.Change != "" && e.Allowed {
		out.linef("To deny it: %s", e.Change)
	} else if e.Change != "" {
		out.linef("To allow it: %s", e.Change)
	}
}
