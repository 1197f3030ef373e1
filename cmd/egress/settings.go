package main

import (
	"net/netip"
	"time"

	"go.uber.org/zap/zapcore"

	"fastlet-egress/internal/budget"
	"fastlet-egress/internal/credentials"
	"fastlet-egress/internal/events"
	"fastlet-egress/internal/policy"
	"fastlet-egress/internal/resolver"
	"fastlet-egress/nft"
	"fastlet-egress/subjects/api"
)

const envPrefix = "OPENSANDBOX_EGRESS_"

type profile string

const (
	fastSandbox profile = "fast-sandbox"
	sidecar     profile = "sidecar"
)

type mode string

const (
	modeDNS   mode = "dns"
	modeNFT   mode = "dns+nft"
	modeProxy mode = "dns+nft+proxy"
)

type telemetry string

const (
	telemetryOff     telemetry = "off"
	telemetryCounter telemetry = "counter"
	telemetrySample  telemetry = "sample"
)

// settings holds the values of all flags and environment variables. docs/settings.md
// describes them, and a test compares that page with the table below.
type settings struct {
	Profile profile // empty if the profile is missing or invalid
	Mode    mode

	HTTPAddr, MetricsAddr string
	StateDir              string
	stateDirChosen        bool

	RulesDir        string
	ReloadInterval  time.Duration
	RulesConfigMaps string
	KubeTokenDir    string

	Upstreams       []netip.AddrPort
	UpstreamTimeout time.Duration
	ProbeName       policy.Name
	ProbeInterval   time.Duration
	LeaseGrace      time.Duration

	Scope         nft.Scope
	SlotInterface string
	PodInterfaces []string
	PodPorts      policy.Ports
	MaxFlows      int
	BlockDoH      bool
	DoHServers    policy.List

	DisabledFeatures, RequiredFeatures []nft.Feature

	MaxRelays           int
	MaxRelaysPerSubject int          // zero if unset
	MemoryLimit         budget.Bytes // zero for the cgroup's

	Token           string
	PodPolicy       *policy.Policy
	PolicyFile      string
	MaxRules        int
	ExemptResolvers []netip.Addr

	interceptionSettings

	LogLevel      zapcore.Level
	SandboxID     string
	Attributes    map[string]string
	DropTelemetry telemetry
	DropLogRate   nft.Rate
	DenyWebhook   string
	WebhookKinds  []events.Kind
	WebhookAuth   credentials.Secret

	// An invalid setting keeps its default and adds to errors, so that the closed
	// table can go in before the process gives up.
	errors   []error
	warnings []string
}

// setting is one variable and its flag.
type setting struct {
	name, fallback, help string
	only                 profile // if set, the other profile ignores the setting
	parse                func(text string) error
}

func (s *settings) table() []setting {
	return append([]setting{
		{"PROFILE", "", "fast-sandbox or sidecar (default sidecar if MODE, RULES or POLICY_FILE is set)", "", into(&s.Profile, oneOf(fastSandbox, sidecar))},
		{"MODE", "", "dns, dns+nft or dns+nft+proxy (default dns+nft; sidecar: dns)", "", into(&s.Mode, parseMode)},
		{"HTTP_ADDR", "", "the API's listener (default 127.0.0.1:18080; sidecar: :18080)", "", into(&s.HTTPAddr, parseListener)},
		{"METRICS_ADDR", "", "/metrics, /healthz and /readyz; empty is off (default :18081; sidecar: off)", "", into(&s.MetricsAddr, parseListener)},
		{"POLICY_DIR", "/var/lib/opensandbox-egress/policy", "the folder for all stored state", "", into(&s.StateDir, anyText)},

		{"RULES_DIR", "/var/egress/rules", "the folder of the operator's rules", "", into(&s.RulesDir, anyText)},
		{"RELOAD_INTERVAL", "1m", "how often to look for changes that raised no event", "", into(&s.ReloadInterval, duration(10*time.Millisecond, 24*time.Hour))},
		{"RULES_CONFIGMAP", "", "namespace/name,...: watch these ConfigMaps instead of the folder", "", into(&s.RulesConfigMaps, anyText)},
		{"KUBE_TOKEN_DIR", "/var/run/secrets/kubernetes.io/serviceaccount", "holds token and ca.crt for that watch", "", into(&s.KubeTokenDir, anyText)},

		{"DNS_UPSTREAM", "", "address[:port],...: the resolvers (default those of /etc/resolv.conf)", "", into(&s.Upstreams, resolver.ParseServers)},
		{"DNS_UPSTREAM_TIMEOUT", "2", "seconds to wait for one resolver", "", into(&s.UpstreamTimeout, duration(10*time.Millisecond, 2*time.Minute))},
		{"DNS_UPSTREAM_PROBE", ".", "the name that health probes ask for", "", into(&s.ProbeName, parseProbeName)},
		{"DNS_UPSTREAM_PROBE_INTERVAL_SEC", "30", "seconds between health probes", "", into(&s.ProbeInterval, duration(10*time.Millisecond, time.Hour))},
		{"LEASE_GRACE", "60s", "how long a lease outlasts its TTL", "", into(&s.LeaseGrace, duration(0, 24*time.Hour))},

		{"SCOPE", "pod", "pod: police all that is forwarded; node: only the slot interface", fastSandbox, into(&s.Scope, parseScope)},
		{"SLOT_INTERFACE", "fsb0", "where sandboxes' packets arrive; a final * makes it a prefix", fastSandbox, into(&s.SlotInterface, parseInterface)},
		{"POD_INTERFACES", "eth*,net*", "the pod's own devices, beside those with a default route; a final * makes a prefix", "", into(&s.PodInterfaces, parseInterfaces)},
		{"POD_PORTS", "", "ports of the pod that active sandboxes may reach, such as 8080,9000-9010", fastSandbox, into(&s.PodPorts, parsePorts)},
		{"MAX_FLOWS", "16384", "conntrack entries that one sandbox may hold", fastSandbox, into(&s.MaxFlows, number(1, 1<<24))},
		{"BLOCK_DOH_443", "false", "drop TCP 443 to DOH_BLOCKLIST, or to everywhere if that is empty", "", into(&s.BlockDoH, policy.ParseSwitch)},
		{"DOH_BLOCKLIST", "", "addresses and CIDRs of DNS-over-HTTPS servers", "", into(&s.DoHServers, parseDoHServers)},
		{"MAX_RELAYS", "4096", "connections through the proxy, in all", "", into(&s.MaxRelays, number(1, 1<<20))},
		{"MAX_RELAYS_PER_SUBJECT", "", "a hard cap on one sandbox's connections through the proxy", "", into(&s.MaxRelaysPerSubject, number(1, 1<<20))},

		{"MEMORY_LIMIT", "", "the memory to stay within, such as 256Mi (default the cgroup's limit)", "", into(&s.MemoryLimit, budget.ParseBytes)},
		{"DISABLE_KERNEL_FEATURES", "", "optional kernel features to do without; see egress doctor", "", into(&s.DisabledFeatures, parseFeatures)},
		{"REQUIRE_KERNEL_FEATURES", "", "optional kernel features whose absence stops the start", "", into(&s.RequiredFeatures, parseFeatures)},

		{"TOKEN", "", "sidecar: the secret that the API wants in " + api.TokenHeader, sidecar, into(&s.Token, anyText)},
		{"RULES", "{}", "sidecar: the first policy, as JSON", sidecar, into(&s.PodPolicy, parsePolicy)},
		{"POLICY_FILE", "", "sidecar: keeps the policy across restarts, and beats RULES", sidecar, into(&s.PolicyFile, anyText)},
		{"MAX_RULES", "4096", "sidecar: rules that the API takes in one policy; 0 is as many as fit", sidecar, into(&s.MaxRules, number(0, 1<<30))},
		{"NAMESERVER_EXEMPT", "", "sidecar: resolvers that the workload may ask directly", sidecar, into(&s.ExemptResolvers, parseAddresses)},

		{"LOG_LEVEL", "info", "debug, info, warn or error", "", into(&s.LogLevel, parseLevel)},
		{"SANDBOX_ID", "", "sandbox_id in every log line, metric and webhook call", "", into(&s.SandboxID, anyText)},
		{"METRICS_EXTRA_ATTRS", "", "key=value,...: added to every log line and metric", "", into(&s.Attributes, parseAttributes)},
		{"DROP_TELEMETRY", "sample", "dropped packets: off, counter, or sample to see some in events too", "", into(&s.DropTelemetry, oneOf(telemetryOff, telemetryCounter, telemetrySample))},
		{"DROP_LOG_RATE", "20/second", "dropped packets that are sampled, for each sandbox", "", into(&s.DropLogRate, parseRate)},
		{"DENY_WEBHOOK", "", "a URL that gets a POST for each denial", "", into(&s.DenyWebhook, events.CheckWebhook)},
		{"DENY_WEBHOOK_KINDS", "lookup", "the denials that it gets, among lookup, connection, request and packet", "", into(&s.WebhookKinds, parseWebhookKinds)},
		{"DENY_WEBHOOK_AUTH", "", "the whole Authorization value for the webhook", "", into(&s.WebhookAuth, parseHeaderSecret)},
	}, s.interceptionTable()...)
}

func (s *settings) kernel() nft.Config {
	cfg := nft.Config{
		Scope: s.Scope, SlotInterface: s.SlotInterface, PodInterfaces: s.PodInterfaces,
		DNSPort: dnsPort, ProxyPort: proxyPort, PodPorts: s.PodPorts,
		NamesOnly: s.Mode == modeDNS, ExemptResolvers: s.ExemptResolvers,
		BlockDoH: s.BlockDoH, DoHServers: s.DoHServers, MaxFlows: uint32(s.MaxFlows),
		ExtraPorts: s.ExtraPorts, ChainPort: s.Chain.Port,
	}
	if s.DropTelemetry == telemetrySample {
		cfg.SampleRate = s.DropLogRate
	}
	return cfg
}

func (s *settings) pod() policy.Pod {
	pod := policy.Pod{
		BlockDoH: s.BlockDoH, DoHServers: s.DoHServers,
		Proxy: s.Mode == modeProxy, Sidecar: s.Profile == sidecar, NamesOnly: s.Mode == modeDNS,
		Interception: s.interception(),
	}
	for _, server := range s.Upstreams {
		pod.Resolvers = append(pod.Resolvers, server.Addr())
	}
	return pod
}

// mark is the socket mark of our own connections. Behind a Fastlet they need none,
// because our rules police only the sandboxes' traffic.
func (s *settings) mark() uint32 {
	if s.Profile == sidecar {
		return nft.OwnMark
	}
	return 0
}
