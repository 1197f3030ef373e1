package main

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"net"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/pflag"

	"fastlet-egress/dns"
	"fastlet-egress/internal/events"
	"fastlet-egress/internal/policy"
	"fastlet-egress/nft"
	"fastlet-egress/proxy"
	"fastlet-egress/subjects/api"
)

const (
	dnsPort   = dns.Port
	proxyPort = proxy.Port
)

func flagName(setting string) string { return strings.ToLower(strings.ReplaceAll(setting, "_", "-")) }

// declareFlags declares the flags of the named settings, or of all if none is named.
func declareFlags(flags *pflag.FlagSet, only ...string) {
	flags.SortFlags = false
	for _, each := range new(settings).table() {
		if len(only) > 0 && !slices.Contains(only, each.name) {
			continue
		}
		flags.String(flagName(each.name), each.fallback, each.help)
		if each.fallback == "false" {
			flags.Lookup(flagName(each.name)).NoOptDefVal = "true"
		}
	}
}

// readSettings collects its errors in settings.errors. A flag overrides its
// variable, and an empty value means the default.
func readSettings(flags *pflag.FlagSet, environ []string) *settings {
	s := &settings{}
	given := map[string]string{}
	for _, pair := range environ {
		name, text, _ := strings.Cut(pair, "=")
		if ours, found := strings.CutPrefix(name, envPrefix); found {
			given[ours] = strings.TrimSpace(text)
		}
	}
	flags.Visit(func(flag *pflag.Flag) {
		given[strings.ToUpper(strings.ReplaceAll(flag.Name, "-", "_"))] = strings.TrimSpace(flag.Value.String())
	})

	others := maps.Clone(given)
	for _, each := range s.table() {
		delete(others, each.name)
		if each.fallback != "" {
			s.fail(each.name, each.parse(each.fallback))
		}
		switch text := given[each.name]; {
		case text == "":
		case each.only != "" && each.only != s.Profile:
			s.warnf("%s%s has no effect outside the %s profile", envPrefix, each.name, each.only)
		default:
			s.fail(each.name, each.parse(text))
		}
		if each.name == "PROFILE" {
			s.chooseProfile(given)
		}
	}
	s.applyProfile(given)
	s.checkPodPorts()
	s.checkWebhook(given)
	s.checkInterception(given)
	if s.Exchange.Unusable != nil {
		s.warnf("vaults with an exchange credential will be refused: %v", s.Exchange.Unusable)
	}
	for _, name := range slices.Sorted(maps.Keys(others)) {
		s.checkUnknown(name, others[name])
	}
	return s
}

func (s *settings) fail(name string, err error) {
	if err != nil {
		s.errors = append(s.errors, fmt.Errorf("%s%s: %w", envPrefix, name, err))
	}
}

func (s *settings) warnf(format string, args ...any) {
	if warning := fmt.Sprintf(format, args...); !slices.Contains(s.warnings, warning) {
		s.warnings = append(s.warnings, warning)
	}
}

// chooseProfile recognises the variables with which OpenSandbox's server starts a
// sidecar. Otherwise it requires PROFILE, so that a bare egress cannot firewall a laptop.
func (s *settings) chooseProfile(given map[string]string) {
	switch {
	case given["PROFILE"] != "":
	case given["MODE"]+given["RULES"]+given["POLICY_FILE"] != "":
		s.Profile = sidecar
	default:
		s.fail("PROFILE", errors.New("required, as fast-sandbox or sidecar; egress firewalls the network namespace that it runs in (see egress --help)"))
	}
}

func (s *settings) applyProfile(given map[string]string) {
	s.stateDirChosen = given["POLICY_DIR"] != ""
	if s.Mode == "" && (given["MODE"] != "" || s.Profile != sidecar) {
		s.Mode = modeNFT // for a misspelt mode too, so that the failed start leaves the closed table
	}
	if s.Profile == sidecar {
		s.Mode, s.Scope, s.SlotInterface, s.HTTPAddr = cmp.Or(s.Mode, modeDNS), nft.ScopeSidecar, "", cmp.Or(s.HTTPAddr, ":18080")
		if s.Token == "" {
			s.warnf("NO TOKEN: the workload, and whoever can reach this pod, can rewrite its policy; set %sTOKEN", envPrefix)
		}
		if s.Mode == modeDNS && s.BlockDoH {
			s.warnf("%sBLOCK_DOH_443 has no effect under MODE=dns", envPrefix)
		}
		return
	}
	s.HTTPAddr = cmp.Or(s.HTTPAddr, "127.0.0.1:18080")
	if _, chosen := given["METRICS_ADDR"]; !chosen {
		s.MetricsAddr = ":18081"
	}
	if s.Mode == modeDNS {
		s.Mode = modeNFT
		s.warnf("%sMODE=dns is taken as dns+nft: the fast-sandbox profile always filters packets", envPrefix)
	}
	if _, err := parseScope(cmp.Or(given["SCOPE"], "pod")); err != nil {
		s.Scope = nft.ScopeNode // closing all forwarding for a misspelt "node" would take a node down
	}
}

func (s *settings) checkPodPorts() {
	own := []uint16{policy.PortDNS, dnsPort, proxyPort}
	for _, listener := range []string{s.HTTPAddr, s.MetricsAddr} {
		_, port, _ := net.SplitHostPort(listener)
		if number, err := strconv.ParseUint(port, 10, 16); err == nil {
			own = append(own, uint16(number))
		}
	}
	if at := slices.IndexFunc(own, s.PodPorts.Contains); at >= 0 {
		s.fail("POD_PORTS", fmt.Errorf("port %d is the egress process's own", own[at]))
		s.PodPorts = nil
	}
}

func (s *settings) checkWebhook(given map[string]string) {
	switch {
	case given["DENY_WEBHOOK"] == "" && given["DENY_WEBHOOK_KINDS"]+given["DENY_WEBHOOK_AUTH"] != "":
		s.warnf("%sDENY_WEBHOOK is not set, so its other settings have no effect", envPrefix)
	case slices.Contains(s.WebhookKinds, events.Packet) && s.DropTelemetry != telemetrySample:
		s.warnf("the webhook gets no packets unless %sDROP_TELEMETRY is sample", envPrefix)
	}
}

// checkUnknown handles a variable with our prefix that is none of our settings.
// A setting of OpenSandbox's egress is fatal where ignoring it would send traffic
// where the operator does not expect it.
func (s *settings) checkUnknown(name, text string) {
	switch {
	case text == "" || slices.Contains(ignoredSettings, name):
	case name == "MITMPROXY_SCRIPT":
		s.fail(name, errors.New("this egress runs no mitmproxy addons; to limit methods and paths, use the HTTP rules of a policy (docs/policies.md)"))
	case name == "ACTIONS_API_VERSION":
		if text != api.ActionsVersion {
			s.fail(name, fmt.Errorf("%s: only %s is supported", policy.Quote(text), api.ActionsVersion))
		}
	default:
		s.warnf("%s is not a setting; see egress --help", policy.Quote(envPrefix+name))
	}
}
