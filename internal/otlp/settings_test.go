package otlp

import (
	"strings"
	"testing"
	"testing/fstest"
	"time"
)

// environment takes variables as NAME=value, where OTLP_ is short for the exporter's prefix.
func environment(variables, hostInfo string) Environment {
	values := map[string]string{}
	for pair := range strings.FieldsSeq(strings.ReplaceAll(variables, "OTLP_", exporterPrefix)) {
		name, value, _ := strings.Cut(pair, "=")
		values[name] = value
	}
	return Environment{Getenv: func(name string) string { return values[name] }, Root: fstest.MapFS{hostInfoFile: {Data: []byte(hostInfo)}}}
}

func TestWhereMetricsGo(t *testing.T) {
	const hostInfo = "node-7\n 192.0.2.8 \n192.0.2.9\n"
	for _, c := range []struct{ variables, hostInfo, want string }{
		{"", "node-7\n", ""},
		{"", hostInfo, "http://192.0.2.8:4318/v1/metrics"},
		{"HOST_IP=node-7", hostInfo, "http://192.0.2.8:4318/v1/metrics"},
		{"HOST_IP=2001:db8::7", hostInfo, "http://[2001:db8::7]:4318/v1/metrics"},
		{"HOST_IP=192.0.2.7 OTLP_ENDPOINT=https://a.test/base/", "", "https://a.test/base/v1/metrics"},
		{"OTLP_ENDPOINT=http://a.test OTLP_METRICS_ENDPOINT=http://b.test:9/push", "", "http://b.test:9/push"},
		{"OTLP_METRICS_ENDPOINT=http://b.test", "", "http://b.test/"},
		{"OTLP_ENDPOINT=http://a.test OTEL_SDK_DISABLED=false", "", "http://a.test/v1/metrics"},
		{"OTLP_ENDPOINT=http://a.test OTEL_SDK_DISABLED=True", hostInfo, ""},
		{"HOST_IP=192.0.2.7 OTEL_METRICS_EXPORTER=NONE", hostInfo, ""},
	} {
		endpoint, err := environment(c.variables, c.hostInfo).endpoint()
		if err != nil || endpoint == nil && c.want != "" || endpoint != nil && endpoint.String() != c.want {
			t.Errorf("%s: got %v and %v, want %q", c.variables, endpoint, err, c.want)
		}
	}
}

func TestAnInvalidEndpointDoesNotFallBack(t *testing.T) {
	for _, invalid := range []string{"secret.test:4318", "grpc://secret.test", "http:///secret", "http://a:secret@[b"} {
		endpoint, err := environment("HOST_IP=192.0.2.7 OTLP_ENDPOINT=http://a.test OTLP_METRICS_ENDPOINT="+invalid, "").endpoint()
		if endpoint != nil || err == nil || !strings.Contains(err.Error(), "METRICS_ENDPOINT") || strings.Contains(err.Error(), "secret") {
			t.Errorf("%s: got %v and %v", invalid, endpoint, err)
		}
	}
}

func TestTimeoutAndCertificateSettings(t *testing.T) {
	same(t, environment("OTLP_TIMEOUT=100 OTLP_METRICS_TIMEOUT=250", "").timeout(), 250*time.Millisecond)
	same(t, environment("OTLP_TIMEOUT=soon", "").timeout(), defaultTimeout)
	for _, variable := range []string{"OTLP_CERTIFICATE", "OTLP_CLIENT_KEY"} {
		if _, err := environment(variable+"=settings_test.go", "").tlsConfig(); err == nil || !strings.Contains(err.Error(), variable) {
			t.Errorf("%s names a file of another kind: %v", variable, err)
		}
	}
}
