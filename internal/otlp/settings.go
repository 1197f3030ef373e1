package otlp

import (
	"cmp"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"net/url"
	"strconv"
	"strings"
	"time"

	"fastlet-egress/internal/regularfile"

	"go.opentelemetry.io/otel/sdk/metric"
)

const (
	exporterPrefix = "OTEL_EXPORTER_OTLP_"
	metricsPath    = "/v1/metrics"
	defaultTimeout = 10 * time.Second

	// With no endpoint set, OpenSandbox's egress pushes to a collector on its node.
	nodePort     = 4318
	hostInfoFile = "etc/hostinfo"
)

// Environment holds OpenTelemetry's variables. The SDK reads those for the interval, the headers,
// compression and the resource from the process by itself. The methods here read those that it would
// ignore beside an HTTP client of ours, and those to which OpenSandbox gives another default.
type Environment struct {
	Getenv func(name string) string
	Root   fs.FS // the file system's root, for /etc/hostinfo
}

func (e Environment) get(name string) string { return strings.TrimSpace(e.Getenv(name)) }

// option returns a setting of the exporter and its variable. The variable for metrics beats the one for all signals.
func (e Environment) option(suffix string) (value, variable string) {
	variable = exporterPrefix + "METRICS_" + suffix
	if e.get(variable) == "" {
		variable = exporterPrefix + suffix
	}
	return e.get(variable), variable
}

// endpoint returns the URL that metrics are posted to, or nil if they are not to be pushed.
func (e Environment) endpoint() (*url.URL, error) {
	if strings.EqualFold(e.get("OTEL_SDK_DISABLED"), "true") || strings.EqualFold(e.get("OTEL_METRICS_EXPORTER"), "none") {
		return nil, nil
	}
	text, variable := e.option("ENDPOINT")
	if text == "" {
		return e.nodeEndpoint(), nil
	}
	endpoint, err := url.Parse(text)
	if err != nil || endpoint.Scheme != "http" && endpoint.Scheme != "https" || endpoint.Hostname() == "" {
		return nil, fmt.Errorf("%s: want an http:// or https:// URL with a host", variable) // unquoted, as it may hold a password
	}
	if variable == exporterPrefix+"ENDPOINT" {
		endpoint.Path = strings.TrimSuffix(endpoint.Path, "/") + metricsPath
	}
	endpoint.Path = cmp.Or(endpoint.Path, "/")
	return endpoint, nil
}

// nodeEndpoint returns the collector at HOST_IP or at the first address in /etc/hostinfo, or nil.
func (e Environment) nodeEndpoint() *url.URL {
	hostInfo, _ := fs.ReadFile(e.Root, hostInfoFile) // most pods have none
	for line := range strings.Lines(e.get("HOST_IP") + "\n" + string(hostInfo)) {
		if node, err := netip.ParseAddr(strings.TrimSpace(line)); err == nil {
			return &url.URL{Scheme: "http", Host: netip.AddrPortFrom(node, nodePort).String(), Path: metricsPath}
		}
	}
	return nil
}

// temporality defaults to OpenSandbox's choice, which the SDK calls lowmemory: deltas
// for counters and histograms, and running totals for what is only observed.
func (e Environment) temporality() metric.TemporalitySelector {
	switch strings.ToLower(e.get(exporterPrefix + "METRICS_TEMPORALITY_PREFERENCE")) {
	case "", "lowmemory":
		return metric.LowMemoryTemporalitySelector
	case "delta":
		return metric.DeltaTemporalitySelector
	}
	return metric.CumulativeTemporalitySelector
}

// timeout bounds one request. The SDK warns of an invalid value.
func (e Environment) timeout() time.Duration {
	text, _ := e.option("TIMEOUT")
	milliseconds, err := strconv.ParseInt(text, 10, 32)
	if err != nil || milliseconds <= 0 {
		return defaultTimeout
	}
	return time.Duration(milliseconds) * time.Millisecond
}

func (e Environment) tlsConfig() (*tls.Config, error) {
	config := &tls.Config{}
	if file, variable := e.option("CERTIFICATE"); file != "" {
		roots, err := readRoots(file)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", variable, err)
		}
		config.RootCAs = roots
	}
	certificateFile, certificateVariable := e.option("CLIENT_CERTIFICATE")
	keyFile, keyVariable := e.option("CLIENT_KEY")
	if certificateFile != "" || keyFile != "" {
		certificate, err := tls.LoadX509KeyPair(certificateFile, keyFile)
		if err != nil {
			return nil, fmt.Errorf("%s and %s: %w", certificateVariable, keyVariable, err)
		}
		config.Certificates = []tls.Certificate{certificate}
	}
	return config, nil
}

func readRoots(file string) (*x509.CertPool, error) {
	text, err := regularfile.Read(file, regularfile.MaxPEM)
	if err != nil {
		return nil, err
	}
	roots := x509.NewCertPool()
	if !roots.AppendCertsFromPEM(text) {
		return nil, errors.New("the file holds no certificate in PEM")
	}
	return roots, nil
}
