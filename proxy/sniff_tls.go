package proxy

import (
	"encoding/binary"
	"errors"

	"golang.org/x/crypto/cryptobyte"

	"fastlet-egress/internal/policy"
)

// From RFC 8446 and RFC 6066.
const (
	recordHandshake     = 22
	recordMajorVersion  = 3
	recordHeaderSize    = 5
	messageClientHello  = 1
	messageHeaderSize   = 4
	versionAndRandom    = 2 + 32
	extensionServerName = 0
	nameTypeHost        = 0
)

var (
	errBadHello = errors.New("the ClientHello is malformed")
	errTwoNames = errors.New("the ClientHello has more than one server name")
)

// sniffTLS joins handshake records until they hold a whole ClientHello.
func sniffTLS(data []byte) (reading, error) {
	var message []byte
	for len(data) > 0 {
		if data[0] != recordHandshake || len(data) > 1 && data[1] != recordMajorVersion {
			if len(message) == 0 {
				return reading{stage: settled}, nil // another protocol that happens to start alike
			}
			return reading{}, errBadHello
		}
		if len(data) < recordHeaderSize {
			break
		}
		end := min(len(data), recordHeaderSize+int(binary.BigEndian.Uint16(data[3:])))
		fragment := data[recordHeaderSize:end:end]
		if len(message) == 0 {
			message = fragment // with no room to spare, so append copies it
		} else {
			message = append(message, fragment...)
		}
		data = data[end:]

		if len(message) > 0 && message[0] != messageClientHello {
			return reading{stage: settled}, nil
		}
		if len(message) < messageHeaderSize {
			continue
		}
		size := messageHeaderSize + int(binary.BigEndian.Uint32(message)&0xffffff)
		if size > maxPreamble {
			return reading{}, errTooLarge
		}
		if len(message) >= size {
			name, err := serverName(message[messageHeaderSize:size])
			return reading{stage: settled, protocol: policy.TLS, host: host{name: name}}, err
		}
	}
	return reading{stage: begun}, nil
}

// serverName reads the SNI. With an encrypted ClientHello that is the outer name.
func serverName(hello cryptobyte.String) (policy.Name, error) {
	var sessionID, cipherSuites, compression, extensions cryptobyte.String
	if !hello.Skip(versionAndRandom) || !hello.ReadUint8LengthPrefixed(&sessionID) ||
		!hello.ReadUint16LengthPrefixed(&cipherSuites) || !hello.ReadUint8LengthPrefixed(&compression) {
		return "", errBadHello
	}
	if hello.Empty() {
		return "", nil // extensions are optional before TLS 1.3
	}
	if !hello.ReadUint16LengthPrefixed(&extensions) || !hello.Empty() {
		return "", errBadHello
	}
	var name cryptobyte.String
	for !extensions.Empty() {
		var kind uint16
		var body, list cryptobyte.String
		var nameType uint8
		switch {
		case !extensions.ReadUint16(&kind) || !extensions.ReadUint16LengthPrefixed(&body):
			return "", errBadHello
		case kind != extensionServerName:
		case name != nil:
			return "", errTwoNames // the server might believe the other one
		case !body.ReadUint16LengthPrefixed(&list) || !body.Empty(),
			!list.ReadUint8(&nameType) || nameType != nameTypeHost,
			!list.ReadUint16LengthPrefixed(&name) || name.Empty():
			return "", errBadHello
		case !list.Empty():
			return "", errTwoNames
		}
	}
	if name == nil {
		return "", nil
	}
	host, err := parseHost(string(name))
	return host.name, err
}
