package policy_test

import (
	"encoding/json"
	"flag"
	"net/netip"
	"strings"

	"fastlet-egress/internal/policy"
)

// Properties run on one seed unless -rapid.seed says otherwise.
func init() {
	for name, value := range map[string]string{"rapid.seed": "1", "rapid.nofailfile": "true"} {
		if err := flag.Set(name, value); err != nil {
			panic(err)
		}
	}
}

var addr = netip.MustParseAddr

// document expands "deny; allow a.test 80,443; deny - 25" and leaves JSON as it is.
func document(text string) string {
	if strings.HasPrefix(text, "{") {
		return text
	}
	parts := strings.Split(text, "; ")
	doc := policy.Document{DefaultAction: policy.Action(parts[0])}
	for _, part := range parts[1:] {
		words := strings.Fields(strings.ReplaceAll(part, ",", " "))
		rule := policy.Rule{Action: policy.Action(words[0]), Target: strings.TrimPrefix(words[1], "-")}
		for _, word := range words[2:] {
			rule.Ports = append(rule.Ports, must(policy.ParsePortRange(word)))
		}
		doc.Egress = append(doc.Egress, rule)
	}
	return string(must(json.Marshal(doc)))
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func listOf(file string, targets ...string) policy.List {
	var builder policy.ListBuilder
	for i, text := range targets {
		builder.Add(must(policy.ParseTarget(text)), file, i+1)
	}
	return builder.List()
}

// evaluatorOf puts a policy in a pod with one of each kind of operator's rule.
func evaluatorOf(text string) policy.Evaluator {
	return policy.Evaluator{
		Pod: &policy.Pod{
			SlotNets:  []netip.Prefix{netip.MustParsePrefix("198.18.0.0/24")},
			Addrs:     []netip.Addr{addr("10.0.0.9"), addr("::1")},
			Resolvers: []netip.Addr{addr("192.0.2.53")},
		},
		Overlay: &policy.Overlay{
			Deny:     listOf("deny.always", "never.test", "192.0.2.66", "both.test"),
			Allow:    listOf("allow.always", "always.test", "10.7.0.1", "both.test", "192.0.2.66"),
			Leasable: listOf("leasable.cidrs", "10.8.0.0/16"),
		},
		Policy: policy.MustParse(document(text)),
	}
}

// flowOf reads "tcp 192.0.2.1:443" or "udp 192.0.2.1:443".
func flowOf(text string) policy.Flow {
	network, rest, _ := strings.Cut(text, " ")
	to := netip.MustParseAddrPort(rest)
	return policy.Flow{Addr: to.Addr(), TCP: network == "tcp", Port: to.Port()}
}
