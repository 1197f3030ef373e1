package lab

import (
	"crypto/tls"
	"net"
)

// ClientHello is the first record that Go's client sends. It panics if the client refuses config.
func ClientHello(config *tls.Config) []byte {
	client, server := net.Pipe()
	defer server.Close()
	go func() {
		defer client.Close()
		_ = tls.Client(client, config).Handshake() // fails when server is closed
	}()
	record := make([]byte, 16<<10)
	size, err := server.Read(record) // a pipe hands over one whole write
	if err != nil {
		panic("lab: the TLS client sent no ClientHello: " + err.Error())
	}
	return record[:size]
}
