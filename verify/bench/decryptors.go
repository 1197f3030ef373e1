package main

import (
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strconv"

	"fastlet-egress/verify/lab"
)

const (
	securePort = 9445 // HTTPS, for requests that carry the secret
	secret     = "bench-secret"
	proxyPort  = "15354"
)

// A decryptor ends a sandbox's TLS, adds the secret to each request, and encrypts
// it again for an origin whose certificate it verifies. It returns the sandbox and its own process ID.
type decryptor func(l *pod, seed *lab.CA) (box *lab.Sandbox, pid int)

func egressDecrypts(l *pod, _ *lab.CA) (*lab.Sandbox, int) {
	l.start(lab.Settings{"MODE": "dns+nft+proxy", "MITMPROXY_EXTRA_PORTS": strconv.Itoa(securePort)})
	box := l.crowd(1)[0]
	box.PutVault(lab.BearerVault(secret, originName)).Want(http.StatusCreated)
	return box, l.Egress.PID()
}

const decryptingHAProxyConfig = `global
	maxconn 1000
defaults
	mode http
	http-reuse always
	timeout connect 10s
	timeout client 1m
	timeout server 1m
listen egress
	bind :%[1]s ssl crt %[2]s alpn h2,http/1.1
	http-request set-header Authorization "Bearer %[3]s"
	server origin %[4]s ssl verify required ca-file %[5]s sni str(%[6]s)
`

// haproxyDecrypts has a certificate that was made beforehand. The other two mint theirs, and then cache it.
func haproxyDecrypts(l *pod, seed *lab.CA) (*lab.Sandbox, int) {
	leaf, err := seed.Certificate(&tls.ClientHelloInfo{ServerName: originName})
	l.must(err)
	key, err := x509.MarshalPKCS8PrivateKey(leaf.PrivateKey)
	l.must(err)
	leafFile := l.write("leaf.pem", encodePEM("CERTIFICATE", leaf.Certificate[0])+encodePEM("PRIVATE KEY", key))
	config := fmt.Sprintf(decryptingHAProxyConfig, proxyPort, leafFile, secret, lab.HostPort(origin, securePort), l.World.CA.File, originName)
	return l.next(), l.referenceProxy("haproxy", "-db", "-f", l.write("haproxy.cfg", config))
}

// mitmproxyDecrypts uses a built-in addon, which does less for each request than OpenSandbox's script.
func mitmproxyDecrypts(l *pod, seed *lab.CA) (*lab.Sandbox, int) {
	folder := filepath.Dir(l.write("mitmproxy-ca.pem", l.read(seed.KeyFile)+l.read(seed.File)))
	return l.next(), l.referenceProxy("mitmdump", "--quiet", "--mode", "transparent", "--listen-port", proxyPort,
		"--modify-headers", "/~q/Authorization/Bearer "+secret, "--set", "confdir="+folder,
		"--set", "stream_large_bodies=1m", "--set", "ssl_verify_upstream_trusted_ca="+l.World.CA.File)
}

func (l *pod) read(path string) string {
	text, err := os.ReadFile(path)
	l.must(err)
	return string(text)
}

func encodePEM(kind string, der []byte) string {
	return string(pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: der}))
}

// start builds a pod with one sandbox, whose connections to the secure origin go through the decryptor.
func (d decryptor) start(t lab.T, p plan) *secureLoad {
	l := newPod(t, p)
	seed := l.Intercept()
	box, pid := d(l, seed)
	l.serveSecureOrigin()
	l.distanceOrigins(0)
	l.reusePorts(box)
	return &secureLoad{pod: l, box: box, pid: pid, client: &tls.Config{
		ServerName: originName, RootCAs: seed.Pool,
		CurvePreferences: []tls.CurveID{tls.X25519}, // which all contenders have
	}}
}

// requests measures kept-alive connections, with h2load's options for the protocol.
func (d decryptor) requests(options ...string) method {
	return func(t lab.T, p plan) sampler {
		load := d.start(t, p)
		return func() sample { return load.keptAliveRequests(options) }
	}
}

func (d decryptor) connections(t lab.T, p plan) sampler {
	load := d.start(t, p)
	return func() sample { return sample{rate: load.handshakesPerSecond()} }
}

func (d decryptor) download(t lab.T, p plan) sampler {
	load := d.start(t, p)
	return func() sample { return sample{throughput: load.gigabitsPerSecond()} }
}

// idleConnections starts a new process for each sample, as an old one would reuse its memory.
func (d decryptor) idleConnections(t lab.T, p plan) sampler {
	return func() (taken sample) {
		if !lab.Scope(func(t lab.T) { taken = sample{memoryEach: d.start(t, p).kibibytesForEachIdle(p.idleConnections)} }) {
			t.Fatalf("the idle connections were not measured")
		}
		return taken
	}
}
