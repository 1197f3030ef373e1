package main

import (
	"cmp"
	"crypto/ed25519"
	"crypto/x509"
	"encoding/json"
	"encoding/pem"
	"errors"
	"fmt"
	"net/netip"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"

	"golang.org/x/net/http/httpguts"

	"fastlet-egress/internal/credentials"
	"fastlet-egress/internal/policy"
	"fastlet-egress/internal/regularfile"
	"fastlet-egress/proxy/chain"
)

const (
	maxExtraPorts       = 13
	maxPassThroughHosts = 256
	signingKeyFile      = "signing.key"
)

// interceptionSettings are those of the vault, of decryption and of the chained proxy.
// Their names are OpenSandbox's, whose egress does this with mitmproxy.
type interceptionSettings struct {
	Intercept       bool
	ExtraPorts      policy.Ports
	PassThrough     policy.List
	CASeedDir       string
	OriginTrustDir  string // empty for the system's roots
	OriginExtraCA   string
	InsecureOrigins bool

	// Hard caps, each zero if unset.
	MaxDecrypted, MaxDecryptedPerSubject, MaxDecryptedRequests int

	VaultDir            string // empty keeps vaults in memory
	VaultRequireTLS     bool
	VaultTrustedProxies []netip.Prefix
	RequireScopedMatch  bool
	RedactBodies        bool

	// Exchange lacks the fields that come from the daemon: Pod, OwnPorts, Dialer, Roots and Memory.
	Exchange      credentials.ExchangerConfig
	signingKeyDir string

	Chain              chain.Endpoint
	ChainAuthorization credentials.Secret
	ChainBypass        policy.List
}

// ignoredSettings configure parts of OpenSandbox's egress that have no counterpart here.
var ignoredSettings = []string{
	"DROP_COUNTER_POLL", "MITMPROXY_PORT", "MITMPROXY_SHADOW",
	"EXPERIMENTAL_REVISION_RUNTIME", "EXPERIMENTAL_FSB_TLS_ADMISSION", "REVISION_DRAIN_TIMEOUT_SECONDS",
}

func (s *interceptionSettings) interceptionTable() []setting {
	capacity := number(1, 1<<20)
	return []setting{
		{"MITMPROXY_TRANSPARENT", "false", "turn on the credential vault and the decryption that it needs", "", into(&s.Intercept, policy.ParseSwitch)},
		{"MITMPROXY_EXTRA_PORTS", "", "ports beside 80 and 443 that carry HTTP or HTTPS", "", into(&s.ExtraPorts, parseExtraPorts)},
		{"MITMPROXY_PASSTHROUGH_HOSTS", "", "a JSON array of names that are never decrypted", "", into(&s.PassThrough, parsePassThrough)},
		{"MITM_CA_SEED_DIR", "", "the folder with the CA that signs for decrypted hosts", fastSandbox, into(&s.CASeedDir, anyText)},
		{"MITMPROXY_UPSTREAM_TRUST_DIR", "", "the roots for verifying origins (default the system's)", "", into(&s.OriginTrustDir, anyText)},
		{"MITMPROXY_UPSTREAM_EXTRA_CA", "", "a PEM file of further roots, for origins and the chained proxy", "", into(&s.OriginExtraCA, anyText)},
		{"MITMPROXY_SSL_INSECURE", "false", "verify no origin, except for a request with a secret", "", into(&s.InsecureOrigins, policy.ParseSwitch)},
		{"FSB_INTERCEPTION_MODE", "", "all or credential-bound; both decrypt only the hosts that need it", fastSandbox, into(new(string), oneOf("all", "credential-bound"))},
		{"FSB_TLS_CAPACITY", "", "a hard cap on one sandbox's decrypted connections", fastSandbox, into(&s.MaxDecryptedPerSubject, capacity)},
		{"FSB_PROCESS_TLS_CAPACITY", "", "a hard cap on all decrypted connections", fastSandbox, into(&s.MaxDecrypted, capacity)},
		{"REVISION_TLS_CAPACITY", "", "sidecar: a hard cap on decrypted connections", sidecar, into(&s.MaxDecrypted, capacity)},
		{"REVISION_REQUEST_CAPACITY", "", "sidecar: a hard cap on decrypted requests in flight", sidecar, into(&s.MaxDecryptedRequests, capacity)},

		{"VAULT_DIR", "", "the folder for stored vaults (default in memory)", fastSandbox, into(&s.VaultDir, anyText)},
		{"VAULT_REDACT_BODIES", "false", "redact secrets in the bodies of replies too", "", into(&s.RedactBodies, policy.ParseSwitch)},
		{"CREDENTIAL_VAULT_REQUIRE_SCOPED_MATCH", "false", "bindings must list their methods and paths", "", into(&s.RequireScopedMatch, policy.ParseSwitch)},
		{"CREDENTIAL_VAULT_REQUIRE_TLS", "false", "sidecar: take vault writes only from loopback or a trusted TLS proxy", "", into(&s.VaultRequireTLS, policy.ParseSwitch)},
		{"CREDENTIAL_VAULT_TRUSTED_PROXY_CIDRS", "", "sidecar: the addresses and CIDRs of those proxies", "", into(&s.VaultTrustedProxies, parseNets)},

		{"CREDENTIAL_RESOLVER_ALLOW", "", "the endpoint prefixes that exchange credentials may name", "", into(&s.Exchange.Allow, parseTexts)},
		{"CREDENTIAL_RESOLVER_TIMEOUT", "2", "whole seconds to wait for a credential resolver", "", s.parseExchangeTimeout},
		{"CREDENTIAL_RESOLVER_MAX_CONCURRENCY", "32", "calls to credential resolvers at a time", "", into(&s.Exchange.MaxConcurrency, number(1, 1024))},
		{"CREDENTIAL_RESOLVER_AUTH", "", "origin=token,...: bearer tokens for credential resolvers", "", into(&s.Exchange.Tokens, parseTokens)},
		{"RESOLVER_SIGNING_KEY", "", "the Ed25519 key, as PEM, that signs the proof for credential resolvers", "", into(&s.Exchange.SigningKey, parseSigningKey)},
		{"RESOLVER_SIGNING_KEY_DIR", "", "a folder whose " + signingKeyFile + " overrides that key", "", into(&s.signingKeyDir, anyText)},
		{"RESOLVER_SIGNING_KID", "", "the key's ID (default SANDBOX_ID)", "", into(&s.Exchange.KeyID, parseKeyID)},

		{"UPSTREAM_PROXY", "", "http[s]://host[:port]: the chained proxy for allowed web traffic", "", into(&s.Chain, chain.ParseEndpoint)},
		{"UPSTREAM_PROXY_AUTH", "", "the whole Proxy-Authorization value for that proxy", "", into(&s.ChainAuthorization, parseHeaderSecret)},
		{"UPSTREAM_PROXY_BYPASS", "", "names, addresses and CIDRs that are dialled directly instead", "", into(&s.ChainBypass, parseBypass)},
	}
}

// checkInterception handles what depends on several settings.
func (s *settings) checkInterception(given map[string]string) {
	for _, name := range []string{"UPSTREAM_PROXY_AUTH", "UPSTREAM_PROXY_BYPASS"} {
		if given[name] != "" && given["UPSTREAM_PROXY"] == "" {
			s.fail(name, errors.New("needs UPSTREAM_PROXY"))
		}
	}
	if s.Chain.IsSet() && s.Mode == modeDNS {
		s.Mode = modeNFT // so that the failed start leaves the closed table
		s.fail("UPSTREAM_PROXY", errors.New("needs MODE=dns+nft or dns+nft+proxy; under MODE=dns traffic would leave directly"))
	}
	if s.signingKeyDir != "" {
		s.readSigningKey()
	}
	s.Exchange.KeyID = cmp.Or(s.Exchange.KeyID, s.SandboxID)
}

// readSigningKey does not stop the start, since the folder may be an optional Secret.
func (s *settings) readSigningKey() {
	text, err := regularfile.Read(filepath.Join(s.signingKeyDir, signingKeyFile), regularfile.MaxPEM)
	if err == nil {
		s.Exchange.SigningKey, err = parseSigningKey(string(text))
	}
	if err != nil {
		s.disableExchange(fmt.Errorf("%sRESOLVER_SIGNING_KEY_DIR: %w", envPrefix, err))
	}
}

// parseExchangeTimeout does not stop the start either, as in OpenSandbox's egress.
func (s *interceptionSettings) parseExchangeTimeout(text string) error {
	seconds, err := number(1, 120)(text)
	if err != nil {
		s.disableExchange(fmt.Errorf("%sCREDENTIAL_RESOLVER_TIMEOUT: %w", envPrefix, err))
	} else {
		s.Exchange.Timeout = time.Duration(seconds) * time.Second
	}
	return nil
}

func (s *interceptionSettings) disableExchange(cause error) {
	s.Exchange.Unusable = errors.Join(s.Exchange.Unusable, cause)
}

// interception leaves HasCA for the daemon to set.
func (s *interceptionSettings) interception() policy.Interception {
	return policy.Interception{
		Enabled: s.Intercept, ExtraPorts: s.ExtraPorts, PassThrough: s.PassThrough, Chained: s.Chain.IsSet(), ChainBypass: s.ChainBypass,
	}
}

func parseExtraPorts(text string) (policy.Ports, error) {
	taken := []uint16{policy.PortHTTP, policy.PortHTTPS, policy.PortDNS}
	ports, err := list(text, func(item string) (uint16, error) {
		port, err := number(1, 65535)(item)
		if err == nil && slices.Contains(taken, uint16(port)) {
			err = invalidValue(item, "each port once, and none of 53, 80 and 443")
		}
		taken = append(taken, uint16(port))
		return uint16(port), err
	})
	if len(ports) > maxExtraPorts {
		err = fmt.Errorf("at most %d ports, got %d", maxExtraPorts, len(ports))
	}
	return policy.PortsOf(ports...), err
}

func parsePassThrough(text string) (policy.List, error) {
	var names []string
	if json.Unmarshal([]byte(text), &names) != nil || len(names) > maxPassThroughHosts {
		return policy.List{}, invalidValue(text, "a JSON array of at most %d names", maxPassThroughHosts)
	}
	return targetList("MITMPROXY_PASSTHROUGH_HOSTS", names, func(target policy.Target) error {
		if !target.IsName() {
			return errors.New("want a name or a wildcard")
		}
		return nil
	})
}

func parseBypass(text string) (policy.List, error) {
	items, _ := parseTexts(text)
	return targetList("UPSTREAM_PROXY_BYPASS", items, func(policy.Target) error { return nil })
}

func parseTexts(text string) ([]string, error) { return list(text, anyText) }

func parseNets(text string) ([]netip.Prefix, error) {
	return list(text, func(item string) (netip.Prefix, error) {
		if addr, err := netip.ParseAddr(item); err == nil {
			return addr.Unmap().Prefix(addr.Unmap().BitLen())
		}
		net, err := netip.ParsePrefix(item)
		if err != nil {
			return net, invalidValue(item, "an address or a CIDR")
		}
		return net.Masked(), nil
	})
}

var keyIDForm = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9_-]{0,62}(:v[0-9]{1,8})?$`)

func parseKeyID(text string) (string, error) {
	if !keyIDForm.MatchString(text) {
		return "", invalidValue(text, "up to 63 letters, digits, - and _, and optionally a version such as :v1")
	}
	return text, nil
}

// The values below are secrets, so their errors quote nothing.

func parseHeaderSecret(text string) (credentials.Secret, error) {
	if text == "" || !httpguts.ValidHeaderFieldValue(text) {
		return credentials.Secret{}, errors.New("the value is empty or has a control character")
	}
	return credentials.NewSecret(text), nil
}

func parseTokens(text string) (map[string]credentials.Secret, error) {
	pairs, _ := parseTexts(text)
	tokens := map[string]credentials.Secret{}
	for i, pair := range pairs {
		origin, value, _ := strings.Cut(pair, "=")
		token, err := parseHeaderSecret(strings.TrimSpace(value))
		if err != nil || !strings.Contains(origin, "://") {
			return nil, fmt.Errorf("item %d: want origin=token, such as https://resolver.example=abc", i+1)
		}
		tokens[strings.TrimSpace(origin)] = token
	}
	return tokens, nil
}

func parseSigningKey(text string) (ed25519.PrivateKey, error) {
	if block, _ := pem.Decode([]byte(text)); block != nil {
		parsed, _ := x509.ParsePKCS8PrivateKey(block.Bytes)
		if key, isEd25519 := parsed.(ed25519.PrivateKey); isEd25519 {
			return key, nil
		}
	}
	return nil, errors.New("want an Ed25519 private key as PKCS#8 PEM")
}
