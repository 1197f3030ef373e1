package proxy

import (
	"bytes"
	"errors"
	"fmt"
	"strings"

	"golang.org/x/crypto/cryptobyte"
	"golang.org/x/net/http2/hpack"

	"fastlet-egress/internal/policy"
)

// From RFC 9113.
const (
	http2Preface = "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"

	frameData         = 0
	frameHeaders      = 1
	framePushPromise  = 5
	frameContinuation = 9

	flagEndHeaders = 0x04
	flagPadded     = 0x08
	flagPriority   = 0x20

	prioritySize    = 5
	headerTableSize = 4096

	// maxHeaderTableSize is what a client may raise the table to, if its server offers that much.
	maxHeaderTableSize = 1 << 20
)

var errBadFrames = errors.New("the HTTP/2 frames are malformed")

// startsHTTP2 reports whether data starts with the preface, or with enough of it to wait for the rest.
func startsHTTP2(data []byte) bool {
	start := data[:min(len(data), len(http2Preface))]
	return len(start) >= len("PRI * ") && string(start) == http2Preface[:len(start)]
}

type frame struct {
	kind, flags uint8
	stream      uint32
	payload     cryptobyte.String
}

func readFrame(data *cryptobyte.String) (f frame, whole bool) {
	var size uint32
	whole = data.ReadUint24(&size) && data.ReadUint8(&f.kind) && data.ReadUint8(&f.flags) &&
		data.ReadUint32(&f.stream) && data.ReadBytes((*[]byte)(&f.payload), int(size))
	return f, whole
}

// sniffHTTP2 reads the host of the first request on a cleartext HTTP/2 connection.
// The preface and the control frames ahead of that request are a greeting, because
// gRPC clients send no request until the server has answered them.
func sniffHTTP2(data []byte) (reading, error) {
	incomplete := reading{stage: begun, protocol: policy.HTTP2}
	rest, whole := bytes.CutPrefix(data, []byte(http2Preface))
	if !whole {
		return incomplete, nil
	}
	for frames := cryptobyte.String(rest); !frames.Empty(); {
		f, whole := readFrame(&frames)
		if !whole {
			return incomplete, nil
		}
		switch f.kind {
		case frameData, framePushPromise, frameContinuation:
			return reading{}, errBadFrames
		case frameHeaders:
			block, whole, err := joinHeaderBlock(f, frames)
			if err != nil {
				return reading{}, err
			}
			if !whole {
				return incomplete, nil
			}
			return readHeaderBlock(block)
		}
	}
	return reading{stage: possible, protocol: policy.HTTP2, preamble: policy.Greeting}, nil
}

// joinHeaderBlock joins a HEADERS frame with the CONTINUATION frames that follow it.
func joinHeaderBlock(headers frame, rest cryptobyte.String) (block []byte, whole bool, err error) {
	var padding uint8
	fragment := headers.payload
	if headers.flags&flagPadded != 0 && !fragment.ReadUint8(&padding) ||
		headers.flags&flagPriority != 0 && !fragment.Skip(prioritySize) || int(padding) > len(fragment) {
		return nil, false, errBadFrames
	}
	block = bytes.Clone(fragment[:len(fragment)-int(padding)])
	for last := headers; last.flags&flagEndHeaders == 0; {
		if last, whole = readFrame(&rest); !whole {
			return nil, false, nil
		}
		if last.kind != frameContinuation || last.stream != headers.stream {
			return nil, false, errBadFrames
		}
		block = append(block, last.payload...)
	}
	return block, true, nil
}

// readHeaderBlock requires :authority and host to agree, as servers differ on which of them wins.
func readHeaderBlock(block []byte) (reading, error) {
	var hosts hostClaims
	var connect bool
	decoder := hpack.NewDecoder(headerTableSize, func(field hpack.HeaderField) {
		switch {
		case strings.EqualFold(field.Name, ":authority"), strings.EqualFold(field.Name, "host"):
			hosts.add([]byte(field.Value))
		case field.Name == ":method":
			connect = connect || field.Value == "CONNECT"
		}
	})
	decoder.SetAllowedMaxDynamicTableSize(maxHeaderTableSize)
	_, err := decoder.Write(block)
	if err == nil {
		err = decoder.Close()
	}
	if err != nil {
		return reading{}, fmt.Errorf("%w: %w", errBadFrames, err)
	}
	hosts.proxyRequest = connect
	return hosts.reading(policy.HTTP2)
}
