package proxy

import (
	"bufio"
	"bytes"
	"cmp"
	"crypto/ecdh"
	"crypto/rand"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"slices"
	"strings"
	"testing"

	"golang.org/x/crypto/cryptobyte"

	"fastlet-egress/internal/policy"
)

// tape is a connection that plays back in and keeps what is written.
type tape struct {
	net.Conn
	in  io.Reader
	out bytes.Buffer
}

func (c *tape) Read(p []byte) (int, error)  { return c.in.Read(p) }
func (c *tape) Write(p []byte) (int, error) { return c.out.Write(p) }

func helloWith(config *tls.Config) string {
	conn := &tape{in: strings.NewReader("")}
	_ = tls.Client(conn, config).Handshake() // fails once the hello is out
	return conn.out.String()
}

// hello is a real ClientHello, with a post-quantum key share.
func hello(name string) string {
	return helloWith(&tls.Config{ServerName: name, InsecureSkipVerify: true})
}

func records(fragments ...string) string {
	var out []byte
	for _, f := range fragments {
		out = append(append(out, 22, 3, 1, byte(len(f)>>8), byte(len(f))), f...)
	}
	return string(out)
}

// helloOf builds a ClientHello with one SNI extension for each list of names.
func helloOf(extensions ...[]string) string {
	var b cryptobyte.Builder
	b.AddUint8(1)
	b.AddUint24LengthPrefixed(func(b *cryptobyte.Builder) {
		b.AddBytes(slices.Concat([]byte{3, 3}, make([]byte, 32), []byte{0, 0, 2, 0x13, 1, 1, 0}))
		if len(extensions) == 0 {
			return
		}
		b.AddUint16LengthPrefixed(func(b *cryptobyte.Builder) {
			for _, names := range extensions {
				var list []byte
				for _, name := range names {
					list = append(append(list, 0, 0, byte(len(name))), name...)
				}
				b.AddBytes(append([]byte{0, 0, 0, byte(len(list) + 2), 0, byte(len(list))}, list...))
			}
		})
	})
	return records(string(b.BytesOrPanic()))
}

func encryptedHello(t *testing.T, outer, inner string) string {
	key, err := ecdh.X25519().GenerateKey(rand.Reader)
	must(t, err)
	var b cryptobyte.Builder
	b.AddUint16LengthPrefixed(func(b *cryptobyte.Builder) {
		b.AddUint16(0xfe0d)
		b.AddUint16LengthPrefixed(func(b *cryptobyte.Builder) {
			b.AddBytes(slices.Concat([]byte{1, 0, 0x20, 0, 32}, key.PublicKey().Bytes(),
				[]byte{0, 4, 0, 1, 0, 1, 0, byte(len(outer))}, []byte(outer), []byte{0, 0}))
		})
	})
	return helloWith(&tls.Config{ServerName: inner, EncryptedClientHelloConfigList: b.BytesOrPanic()})
}

// outcome is the name, or else "nameless", "refused" or the stage.
func outcome(data string) string {
	read, err := sniff([]byte(data))
	switch {
	case err != nil:
		return "refused"
	case read.preamble == policy.ProxyRequest:
		return fmt.Sprintf("to %s:%d", cmp.Or(string(read.host.name), read.host.addr.String()), read.port)
	case read.host.name != "":
		return string(read.host.name)
	case read.preamble == policy.Greeting:
		return "greeting"
	}
	return [...]string{settled: "nameless", possible: "possible", likely: "likely", begun: "begun"}[read.stage]
}

func TestSniffTLS(t *testing.T) {
	message := hello("a.test")[recordHeaderSize:]
	var oneByOne []string
	for i := range len(message) {
		oneByOne = append(oneByOne, message[i:i+1])
	}
	for what, c := range map[string]struct{ data, want string }{
		"real":                  {hello("a.test"), "a.test"},
		"with early data":       {hello("a.test") + "\x14\x03\x03\x00\x01\x01", "a.test"},
		"encrypted":             {encryptedHello(t, "outer.test", "inner.test"), "outer.test"},
		"a record a byte":       {records(oneByOne...), "a.test"},
		"an empty record first": {records("", message), "a.test"},
		"spelling":              {helloOf([]string{"A.Test."}), "a.test"},
		"no SNI":                {hello(""), "nameless"},
		"no extensions":         {helloOf(), "nameless"},
		"IPv4 literal":          {helloOf([]string{"192.0.2.1"}), "nameless"},
		"IPv6 literal":          {helloOf([]string{"2001:db8::1"}), "nameless"},
		"two extensions":        {helloOf([]string{"a.test"}, []string{"b.test"}), "refused"},
		"two names":             {helloOf([]string{"a.test", "b.test"}), "refused"},
		"empty name":            {helloOf([]string{""}), "refused"},
		"empty list":            {helloOf(nil), "refused"},
		"NUL in the name":       {helloOf([]string{"b.test\x00.a.test"}), "refused"},
		"port in the name":      {helloOf([]string{"a.test:443"}), "refused"},
		"an alert in between":   {records(message[:9]) + "\x15\x03\x01\x00\x02\x01\x00" + records(message[9:]), "refused"},
		"too large":             {records("\x01\x01\x00\x00"), "refused"},
		"garbage inside":        {records("\x01\x00\x00\x03abc"), "refused"},
		"a length of 22":        {"\x16\x00\x00\x00\x03select", "nameless"},
		"a length of 790":       {"\x16\x03\x00\x00\x07\x00\x00\x00", "nameless"},
	} {
		if got := outcome(c.data); got != c.want {
			t.Errorf("%s: %s, want %s", what, got, c.want)
		}
	}
}

func TestSniffSplitAtEveryOffset(t *testing.T) {
	message := hello("a.test")[recordHeaderSize:]
	for cut := 1; cut < len(message); cut++ {
		if got := outcome(records(message[:cut], message[cut:])); got != "a.test" {
			t.Fatalf("records split at %d: %s", cut, got)
		}
	}
	for _, data := range []string{
		records(message), records(message[:2], message[2:700], message[700:]), request("a.test"),
		"CONNECT a.test:443 HTTP/1.1\r\n\r\n", "POST http://a.test/ HTTP/1.0\n\n", "OPTIONS * HTTP/1.1\nHost: a.test\n\n",
	} {
		for cut := 1; cut < len(data); cut++ {
			if got := outcome(data[:cut]); got != "begun" {
				t.Fatalf("the first %d bytes of %.30q: %s", cut, data, got)
			}
		}
	}
}

var httpCases = map[string]string{
	request("a.test"):         "a.test",
	request("A.TEST.:8080"):   "a.test",
	request("a.test:"):        "a.test",
	request("bücher.test"):    "xn--bcher-kva.test",
	request("192.0.2.1:80"):   "nameless",
	request("[2001:db8::1]"):  "nameless",
	request("[::1]:80"):       "nameless",
	request(""):               "nameless",
	request(":80"):            "refused",
	request("a.test:http"):    "refused",
	request("a.test, b.test"): "refused",
	request("b.test@a.test"):  "refused",
	request("a..test"):        "refused",
	request("2130706433"):     "refused",

	"\r\n\n" + request("a.test"):                                    "a.test",
	request("a.test") + request("b.test"):                           "a.test",
	"M-SEARCH * HTTP/1.1\r\nhOsT:\ta.test \r\n\r\n":                 "a.test",
	"get  /a b\thttp/1.1 \nHost : a.test\n\n":                       "a.test",
	"GET /?u=http://b.test/ HTTP/1.1\r\nHost: a.test\r\n\r\n":       "a.test",
	"GET http://u:p@a.test:81?b.test HTTP/1.0\r\n\r\n":              "to a.test:81",
	"GET http://a.test/ HTTP/1.1\r\nHost: A.test:8080\r\n\r\n":      "to a.test:80",
	"GET HTTPS://a.test/ HTTP/1.1\r\n\r\n":                          "to a.test:443",
	"CONNECT [2001:db8::1]:22 HTTP/1.1\r\n\r\n":                     "to 2001:db8::1:22",
	"CONNECT a.test:443 HTTP/1.1\r\nHost: a.test\r\n\r\n":           "to a.test:443",
	"GET / HTTP/1.1\r\nHost:\r\n a.test\r\n\r\n":                    "a.test",
	"GET / HTTP/1.1\r\nX: 1\r\n 2\r\nHost: a.test\r\n\r\n":          "a.test",
	"GET / HTTP/1.1\r\nHostile: b.test\r\nHost: a.test\r\n\r\n":     "a.test",
	"GET / HTTP/1.1\r\nHost: a.test\r\nHost: a.test\r\n\r\n":        "a.test",
	"GET / HTTP/1.1\r\nHost: a.test\r\nHost: b.test\r\n\r\n":        "refused",
	"GET / HTTP/1.1\r\nHost: a.test\r\nHost:\r\n\r\n":               "refused",
	"GET http://b.test/ HTTP/1.1\r\nHost: a.test\r\n\r\n":           "refused",
	"GET http://192.0.2.1/ HTTP/1.1\r\nHost: a.test\r\n\r\n":        "refused",
	"GET http://b.test\\@a.test/ HTTP/1.1\r\n\r\n":                  "refused",
	"CONNECT b.test:443 HTTP/1.1\r\nHost: a.test\r\n\r\n":           "refused",
	"GET / HTTP/1.1\r\nHost: a.test\r\n .b.test\r\n\r\n":            "refused",
	"GET / HTTP/1.1\r\nHost: a.test\r\nX:\r\n Host: b.test\r\n\r\n": "refused",
	"GET / HTTP/1.1\r\n Host: b.test\r\n\r\n":                       "refused",
	"GET / HTTP/1.1\r\nX: 1\rHost: b.test\r\nHost: a.test\r\n\r\n":  "refused",
	"GET / HTTP/1.0\r\n\r\nHost: a.test\r\n\r\n":                    "nameless",
	"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n":                              "greeting",
	"GET / HTTP/1.1\r\nHost: a.test\r\n":                            "begun",
	"PROPFIND /":                                                    "begun",
	"CONNECT  HTTP/1.1\r\nHost: a.test\r\n\r\n":                     "refused",
	"PROPF": "likely",
	"\r\n":  "likely",

	"SSH-2.0-OpenSSH_9.6 Debian\r\n":     "greeting",
	"SSH-1.99-x/1\n\x00\x00":             "greeting",
	"SSH-2.0-x/1":                        "possible",
	"SSH-2.0-x\r\nGET /":                 "begun",
	"SSH-2.0-x\r\n" + request("a.test"):  "a.test",
	"SSH-2.0-x / HTTP/1.0\r\n\r\n":       "nameless",
	"EHLO x\r\n":                         "nameless",
	"PING\r\n":                           "nameless",
	"GET /key\r\n":                       "nameless",
	"*1\r\n$4\r\nPING\r\n":               "nameless",
	"OPTIONS rtsp://a.test RTSP/1.0\n":   "nameless",
	"\x00\x00\x00\x08\x04\xd2\x16\x2f":   "nameless",
	"AMQP\x00\x00\x09\x01":               "nameless",
	`{"id":1}`:                           "nameless",
	"ping":                               "possible",
	"SSH-2.0-OpenSSH":                    "possible",
	"GET key":                            "possible",
	"SET /key value":                     "possible",
	strings.Repeat("A", longestMethod+1): "possible",
}

func TestSniffHTTP(t *testing.T) {
	for data, want := range httpCases {
		if got := outcome(data); got != want {
			t.Errorf("%q: %s, want %s", data, got, want)
		}
	}
}

// checkSniff holds what must be true of any bytes, and returns the name if they
// were accepted.
func checkSniff(t *testing.T, data []byte, cut uint16) (name policy.Name, accepted bool) {
	before := bytes.Clone(data)
	read, err := sniff(data)
	if !bytes.Equal(data, before) {
		t.Fatal("sniffing changed the bytes")
	}
	name = read.host.name
	if name != "" {
		if again, bad := policy.ParseName(string(name)); again != name || bad != nil || read.stage != settled || err != nil {
			t.Fatalf("name %q at stage %d with error %v", name, read.stage, err)
		}
	}
	part := data[:int(cut)%(len(data)+1)]
	if early, earlyErr := sniff(part); early.stage == settled && ((earlyErr == nil) != (err == nil) || err == nil && early != read) {
		t.Fatalf("%d bytes settle on %+v (%v), all on %+v (%v)", len(part), early, earlyErr, read, err)
	}
	return name, read.stage == settled && err == nil
}

// Where Go's own server finds a valid name, the sniffer finds the same or refuses.
func checkAgrees(t *testing.T, name policy.Name, serverSees string) {
	if want, err := policy.ParseName(serverSees); err == nil && name != want {
		t.Fatalf("sniffed %q, but a server sees %q", name, serverSees)
	}
}

func FuzzSniffTLS(f *testing.F) {
	small := helloOf([]string{"a.test"})
	for _, seed := range []string{hello("a.test"), small, helloOf(), records(small[5:8], small[8:]), helloOf([]string{"a.test"}, []string{"b.test"})} {
		f.Add([]byte(seed), uint16(40))
	}
	f.Fuzz(func(t *testing.T, data []byte, cut uint16) {
		name, accepted := checkSniff(t, data, cut)
		if !accepted || !bytes.HasPrefix(data, []byte{recordHandshake, recordMajorVersion}) {
			return
		}
		_ = tls.Server(&tape{in: bytes.NewReader(data)}, &tls.Config{GetConfigForClient: func(hello *tls.ClientHelloInfo) (*tls.Config, error) {
			checkAgrees(t, name, hello.ServerName)
			return nil, errors.New("seen enough")
		}}).Handshake()
	})
}

func FuzzSniffHTTP(f *testing.F) {
	for seed := range httpCases {
		f.Add([]byte(seed), uint16(20))
	}
	f.Fuzz(func(t *testing.T, data []byte, cut uint16) {
		name, accepted := checkSniff(t, data, cut)
		if r, err := http.ReadRequest(bufio.NewReader(bytes.NewReader(data))); accepted && err == nil {
			host, _, err := net.SplitHostPort(r.Host)
			if err != nil || strings.HasPrefix(r.Host, "[") {
				host = r.Host
			}
			checkAgrees(t, name, host)
		}
	})
}

func BenchmarkSniff(b *testing.B) {
	for protocol, text := range map[string]string{"tls": hello("a.test"), "http": request("a.test")} {
		b.Run(protocol, func(b *testing.B) {
			b.ReportAllocs()
			data := []byte(text)
			for b.Loop() {
				if read, _ := sniff(data); read.host.name != "a.test" {
					b.Fatal(read)
				}
			}
		})
	}
}
