package main

import (
	"errors"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/spf13/pflag"

	"fastlet-egress/nft"
)

// read takes flags, and variables without their prefix.
func read(t *testing.T, words ...string) *settings {
	t.Helper()
	var args, environ []string
	for _, word := range words {
		if strings.HasPrefix(word, "--") {
			args = append(args, word)
		} else {
			environ = append(environ, envPrefix+word)
		}
	}
	flags := pflag.NewFlagSet("egress", pflag.ContinueOnError)
	declareFlags(flags)
	if flags.Parse(args) != nil {
		t.Fatalf("bad flags %q", args)
	}
	return readSettings(flags, environ)
}

const pool = "PROFILE=fast-sandbox"

func TestGoodSettings(t *testing.T) {
	for words, holds := range map[string]func(*settings) bool{
		pool: func(s *settings) bool {
			return s.Mode == modeNFT && s.HTTPAddr == "127.0.0.1:18080" && s.MetricsAddr == ":18081" && s.LeaseGrace == time.Minute &&
				s.kernel().SampleRate == nft.Rate{Count: 20, Period: time.Second} && s.mark() == 0 && len(s.warnings) == 0
		},
		"RULES={}": func(s *settings) bool {
			return s.Profile == sidecar && s.Mode == modeDNS && s.HTTPAddr == ":18080" && s.MetricsAddr == "" && s.Scope == nft.ScopeSidecar
		},
		"POLICY_FILE=/p":                           func(s *settings) bool { return s.Profile == sidecar },
		"MODE=NFT+dns":                             func(s *settings) bool { return s.Profile == sidecar && s.Mode == modeNFT },
		pool + " MODE=dns":                         func(s *settings) bool { return s.Mode == modeNFT && !s.pod().NamesOnly },
		pool + " MODE=proxy+dns+nft":               func(s *settings) bool { return s.pod().Proxy },
		pool + " METRICS_ADDR=":                    func(s *settings) bool { return s.MetricsAddr == "" },
		pool + " LEASE_GRACE=":                     func(s *settings) bool { return s.LeaseGrace == time.Minute },
		pool + " LEASE_GRACE=5 --lease-grace=0.5":  func(s *settings) bool { return s.LeaseGrace == time.Second/2 },
		pool + " --block-doh-443":                  func(s *settings) bool { return s.BlockDoH },
		pool + " BLOCK_DOH_443=Yes":                func(s *settings) bool { return s.BlockDoH },
		pool + " DOH_BLOCKLIST=192.0.2.1,,::1/64,": func(s *settings) bool { return s.DoHServers.Len() == 2 },
		pool + " POD_PORTS=81,80,9000-9001":        func(s *settings) bool { return s.PodPorts.String() == "80-81, 9000-9001" },
		pool + " SCOPE=Node SLOT_INTERFACE=fh*":    func(s *settings) bool { return s.Scope == nft.ScopeNode && s.SlotInterface == "fh*" },
		pool + " DROP_TELEMETRY=counter":           func(s *settings) bool { return s.kernel().SampleRate.Count == 0 },
		pool + " RULES=nonsense TOKEN=unused":      func(s *settings) bool { return s.Token == "" && len(s.warnings) == 2 },
		pool + " MITMPROXY_TRANSPARENT=false":      func(s *settings) bool { return len(s.warnings) == 0 },
		pool + " MITMPROXY_TRANSPARENT=true MITMPROXY_PORT=18081 MITMPROXY_EXTRA_PORTS=8443 VAULT_DIR=/v": func(s *settings) bool {
			pod := s.pod()
			return len(s.warnings) == 0 && pod.Interception.Enabled && pod.InterceptedPorts().String() == "80, 443, 8443" && s.Exchange.Timeout == 2*time.Second
		},
		pool + " UPSTREAM_PROXY=https://proxy.test UPSTREAM_PROXY_BYPASS=*.corp.test,10.0.0.0/8": func(s *settings) bool {
			return s.pod().Interception.Chained && s.kernel().ChainPort == 443 && s.ChainBypass.Len() == 2
		},
		pool + " METRICS_EXTRA_ATTRS=a=b=c,d= --sandbox-id=x": func(s *settings) bool {
			return s.attributes()["a"] == "b=c" && s.attributes()["sandbox_id"] == "x" && len(s.attributes()) == 3
		},
	} {
		if s := read(t, strings.Fields(words)...); len(s.errors) > 0 || !holds(s) {
			t.Errorf("%s: got %+v", words, s)
		}
	}
}

func TestBadSettingsAreNamed(t *testing.T) {
	for _, bad := range []string{
		"PROFILE=fastsandbox", "MODE=nft", "MODE=dns+proxy", "MODE=dns+nftables", "HTTP_ADDR=18080", "METRICS_ADDR=:99999", "RELOAD_INTERVAL=0",
		"DNS_UPSTREAM=resolver.test", "DNS_UPSTREAM_TIMEOUT=121", "DNS_UPSTREAM_PROBE=a..test", "LEASE_GRACE=-1s", "LEASE_GRACE=soon",
		"SCOPE=cluster", "SLOT_INTERFACE=*", "SLOT_INTERFACE=sixteen-letters-", "POD_PORTS=0", "POD_PORTS=18000-19000", "POD_PORTS=15354",
		"MAX_FLOWS=0", "BLOCK_DOH_443=ture", "DOH_BLOCKLIST=192.0.2.1,dns.test", "MAX_RELAYS=-1", "LOG_LEVEL=loud", "METRICS_EXTRA_ATTRS=a",
		"DENY_WEBHOOK=hook.test", "DROP_TELEMETRY=on", "DROP_LOG_RATE=20", "DROP_LOG_RATE=0/second",
		"MITMPROXY_EXTRA_PORTS=443", "MITMPROXY_EXTRA_PORTS=81,81", "MITMPROXY_EXTRA_PORTS=1,2,3,4,5,6,7,8,9,10,11,12,13,14", "FSB_INTERCEPTION_MODE=some",
		"MITMPROXY_PASSTHROUGH_HOSTS=a.test", `MITMPROXY_PASSTHROUGH_HOSTS=["192.0.2.1"]`, "FSB_TLS_CAPACITY=0", "RESOLVER_SIGNING_KID=-a",
		"CREDENTIAL_VAULT_TRUSTED_PROXY_CIDRS=a.test", "UPSTREAM_PROXY=socks5://proxy.test", "UPSTREAM_PROXY_AUTH=x", "UPSTREAM_PROXY_BYPASS=a.test",
		"PROFILE=sidecar UPSTREAM_PROXY=http://proxy.test", "UPSTREAM_PROXY=http://proxy.test UPSTREAM_PROXY_BYPASS=a..test",
		"DISABLE_KERNEL_FEATURES=bridges", "POD_INTERFACES=eth0,*", "MEMORY_LIMIT=lots",
		"MITMPROXY_SCRIPT=/a.py", "ACTIONS_API_VERSION=sandbox.fast.io/actions/v2",
		"DENY_WEBHOOK_KINDS=lookup,flow", "PROFILE=sidecar RULES={", "PROFILE=sidecar MAX_RULES=many", "PROFILE=sidecar NAMESERVER_EXEMPT=192.0.2.1:53",
	} {
		words := strings.Fields(bad)
		name, _, _ := strings.Cut(words[len(words)-1], "=")
		s := read(t, append([]string{pool}, words...)...)
		if len(s.errors) != 1 || !strings.HasPrefix(s.errors[0].Error(), envPrefix+name+": ") {
			t.Errorf("%s: got %v", bad, errors.Join(s.errors...))
		}
	}
}

func TestErrorsQuoteNoSecret(t *testing.T) {
	for _, bad := range []string{
		"UPSTREAM_PROXY=http://me:s3cret@proxy.test", "UPSTREAM_PROXY=me:s3cret@proxy.test", "UPSTREAM_PROXY_AUTH=s3cret\x01",
		"CREDENTIAL_RESOLVER_AUTH=s3cret", "RESOLVER_SIGNING_KEY=s3cret", "DENY_WEBHOOK_AUTH=s3cret\x01",
	} {
		if err := errors.Join(read(t, pool, bad).errors...); err == nil || strings.Contains(err.Error(), "s3cret") {
			t.Errorf("%q: got %v", bad, err)
		}
	}
}

func TestNoProfileMeansNoTable(t *testing.T) {
	for _, words := range [][]string{nil, {"RULES_DIR=/rules"}, {"PROFILE=fast", "MODE=dns"}} {
		if s := read(t, words...); s.Profile != "" || len(s.errors) == 0 {
			t.Errorf("%q: profile %q, errors %v", words, s.Profile, s.errors)
		}
	}
}

func TestATypoLeavesTheRightTableBehind(t *testing.T) {
	if read(t, "MODE=dns+ntf").kernel().NamesOnly {
		t.Error("a misspelt mode would leave packets unfiltered")
	}
	if read(t, pool, "SCOPE=nod").kernel().Scope != nft.ScopeNode {
		t.Error("a misspelt scope would stop all of a node's forwarding")
	}
}

func TestWarnings(t *testing.T) {
	for words, want := range map[string]string{
		pool + " CREDENTIAL_RESOLVER_TIMEOUT=0.5":                                         "exchange credential will be refused",
		pool + " RESOLVER_SIGNING_KEY_DIR=/nowhere":                                       "signing.key",
		pool + " DENY_WEBHOOK_AUTH=a":                                                     "DENY_WEBHOOK is not set",
		pool + " DENY_WEBHOOK=http://a.test DENY_WEBHOOK_KINDS=packet DROP_TELEMETRY=off": "no packets",
		pool + " LEASE_GRAC=5s":                                                           "LEASE_GRAC",
		pool + " MODE=dns":                                                                "dns+nft",
		"MODE=dns+nft":                                                                    "NO TOKEN",
	} {
		if s := read(t, strings.Fields(words)...); len(s.errors) > 0 || len(s.warnings) != 1 || !strings.Contains(s.warnings[0], want) {
			t.Errorf("%s: warnings %q, errors %v", words, s.warnings, s.errors)
		}
	}
}

func TestTheManualListsEverySetting(t *testing.T) {
	manual, err := os.ReadFile("../../docs/settings.md")
	if err != nil {
		t.Fatal(err)
	}
	ours, _, _ := strings.Cut(string(manual), "## OpenSandbox's other settings")
	rows := regexp.MustCompile("(?m)^\\| `([A-Z0-9_]+)` \\| (.*?) \\|").FindAllStringSubmatch(ours, -1)
	table := new(settings).table()
	if len(rows) != len(table) {
		t.Errorf("the manual has %d settings, the binary %d", len(rows), len(table))
	}
	for _, each := range table {
		at := slices.IndexFunc(rows, func(row []string) bool { return row[1] == each.name })
		if at < 0 || each.fallback != "" && rows[at][2] != "`"+each.fallback+"`" {
			t.Errorf("the manual lacks %s with the default %q", each.name, each.fallback)
		}
	}
}
