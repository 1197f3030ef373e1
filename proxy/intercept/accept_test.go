package intercept

import (
	"crypto/tls"
	"testing"
)

// The extensions are those of each program's real ClientHello.
func TestOnlyTheOldLibcurlIsKeptFromHTTP2(t *testing.T) {
	for _, c := range []struct {
		client     string
		extensions []uint16
		hangs      bool
	}{
		{"Debian 12's git: libcurl 7.88 on GnuTLS", []uint16{5, 10, 11, 13, 16, 22, 23, 51, 43, 65281, 0, 28}, true},
		{"Debian 13's git: libcurl 8.14 on GnuTLS", []uint16{13, 65281, 28, 51, 43, 23, 0, 16, 10, 22, 45, 5, 35, 11}, false},
		{"libcurl 8.5 on OpenSSL", []uint16{65281, 0, 11, 10, 16, 22, 23, 49, 13, 43, 45, 51}, false},
	} {
		if got := hangsInHTTP2Uploads(&tls.ClientHelloInfo{Extensions: c.extensions}); got != c.hangs {
			t.Errorf("%s: got %t, want %t", c.client, got, c.hangs)
		}
	}
}
