package proxy

import (
	"bytes"
	"encoding/binary"
	"io"
	"net"
	"strings"
	"testing"

	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"
)

var http2Greeting = http2Preface + http2Frame(uint8(http2.FrameSettings), 0, 0, "")

func http2Frame(kind, flags uint8, stream uint32, payload string) string {
	header := binary.BigEndian.AppendUint32(nil, uint32(len(payload)))[1:]
	return string(binary.BigEndian.AppendUint32(append(header, kind, flags), stream)) + payload
}

// headerBlock takes names and values in turn.
func headerBlock(fields ...string) string {
	var block bytes.Buffer
	encoder := hpack.NewEncoder(&block)
	for i := 0; i < len(fields); i += 2 {
		_ = encoder.WriteField(hpack.HeaderField{Name: fields[i], Value: fields[i+1]}) // a Buffer takes every write
	}
	return block.String()
}

func http2Request(fields ...string) string {
	return http2Frame(frameHeaders, flagEndHeaders, 1, headerBlock(":method", "GET", ":scheme", "http", ":path", "/")+headerBlock(fields...))
}

func http2Cases() map[string]string {
	block := headerBlock(":authority", "a.test")
	start := http2Frame(frameHeaders, 0, 1, block[:3])
	return map[string]string{
		"":                                      "greeting",
		http2Frame(6, 0, 0, "12345678"):         "greeting",
		http2Request():                          "nameless",
		http2Request(":authority", "192.0.2.1"): "nameless",

		http2Request(":authority", "A.test:50051"):                                                                 "a.test",
		http2Request("host", "a.test"):                                                                             "a.test",
		http2Request(":authority", "a.test", "host", "a.test:80"):                                                  "a.test",
		http2Request(":authority", "a.test") + http2Request(":authority", "b.test"):                                "a.test",
		http2Frame(frameHeaders, flagEndHeaders|flagPadded|flagPriority, 1, "\x02prior"+block+"\x00\x00"):          "a.test",
		start + http2Frame(frameContinuation, flagEndHeaders, 1, block[3:]):                                        "a.test",
		http2Frame(frameHeaders, flagEndHeaders, 1, headerBlock(":method", "CONNECT", ":authority", "a.test:443")): "to a.test:443",

		start:     "begun",
		start[:4]: "begun",

		http2Request(":authority", "a.test", "host", "b.test"):                    "refused",
		http2Request(":authority", "a.test", "Host", "b.test"):                    "refused",
		http2Request(":authority", "a.test", ":authority", "b.test"):              "refused",
		http2Request(":authority", "b.test@a.test"):                               "refused",
		http2Frame(frameData, 0, 1, request("b.test")):                            "refused",
		http2Frame(frameContinuation, flagEndHeaders, 1, block):                   "refused",
		start + http2Frame(frameContinuation, flagEndHeaders, 3, block[3:]):       "refused",
		start + http2Request(":authority", "a.test"):                              "refused",
		http2Frame(frameHeaders, flagEndHeaders, 1, block[:3]):                    "refused",
		http2Frame(frameHeaders, flagEndHeaders|flagPadded, 1, "\xff"+block):      "refused",
		http2Frame(frameHeaders, flagEndHeaders, 1, block+"\xff\xff\xff\xff\x07"): "refused",
	}
}

func TestSniffHTTP2(t *testing.T) {
	for frames, want := range http2Cases() {
		if got := outcome(http2Greeting + frames); got != want {
			t.Errorf("%q: %s, want %s", frames, got, want)
		}
	}
	headers := http2Request(":authority", "a.test")
	for cut := 1; cut < len(headers); cut++ {
		if got := outcome(http2Greeting + headers[:cut]); got != "begun" {
			t.Fatalf("the first %d bytes of a request: %s", cut, got)
		}
	}
}

func FuzzSniffHTTP2(f *testing.F) {
	for seed := range http2Cases() {
		f.Add([]byte(seed), uint16(30))
	}
	f.Fuzz(func(t *testing.T, frames []byte, cut uint16) {
		name, accepted := checkSniff(t, append([]byte(http2Preface), frames...), cut)
		if !accepted {
			return
		}
		framer := http2.NewFramer(io.Discard, bytes.NewReader(frames))
		framer.ReadMetaHeaders = hpack.NewDecoder(headerTableSize, nil)
		for frame, err := framer.ReadFrame(); err == nil; frame, err = framer.ReadFrame() {
			if headers, ok := frame.(*http2.MetaHeadersFrame); ok {
				authority := headers.PseudoValue("authority")
				if host, _, err := net.SplitHostPort(authority); err == nil && !strings.HasPrefix(authority, "[") {
					authority = host
				}
				checkAgrees(t, name, authority)
				return
			}
		}
	})
}
