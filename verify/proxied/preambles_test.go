package proxied

import (
	"bytes"
	"crypto/ecdh"
	"crypto/rand"
	"crypto/tls"
	"encoding/binary"
	"fmt"
	"io"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/crypto/cryptobyte"
	"golang.org/x/sync/errgroup"

	"fastlet-egress/verify/lab"
)

const (
	echoPort     = 7000
	recordHeader = 5
)

func asTwoRecords(hello []byte, at int) (first, second []byte) {
	record := func(fragment []byte) []byte {
		return append(binary.BigEndian.AppendUint16(slices.Clone(hello[:3]), uint16(len(fragment))), fragment...)
	}
	return record(hello[recordHeader:at]), record(hello[at:])
}

// echoed sends each part in a segment of its own, and reports whether all came
// back unchanged. The only other outcome that is no error is a reset.
func echoed(t *testing.T, box *lab.Sandbox, parts ...[]byte) (bool, error) {
	conn, err := box.DialContext(t.Context(), "tcp", lab.HostPort(lab.Web, echoPort))
	if err != nil {
		return false, err
	}
	defer conn.Close()
	err = conn.SetDeadline(time.Now().Add(lab.Patience))
	for i, part := range parts {
		if i > 0 {
			time.Sleep(5 * time.Millisecond) // so that the proxy mostly reads the parts apart
		}
		if err == nil {
			_, err = conn.Write(part)
		}
	}
	sent := slices.Concat(parts...)
	got, size := make([]byte, len(sent)), 0
	if err == nil {
		size, err = io.ReadFull(conn, got)
	}
	switch {
	case size == 0 && lab.IsReset(err):
		return false, nil
	case err != nil || !bytes.Equal(got, sent):
		return false, fmt.Errorf("%d of %d bytes came back, or changed: %w", size, len(sent), err)
	}
	return true, nil
}

// Each sandbox would treat a missed or partial name the other way: the first as
// denied by default, the second as allowed by default.
func TestClientHelloSplitAtEveryOffset(t *testing.T) {
	t.Parallel()
	p := startPod(t, lab.Settings{"MAX_RELAYS_PER_SUBJECT": "4096"})
	p.World.Serve(echoPort, lab.Echo)
	allowing := p.Sandbox("allowing").Activate(onlyGood)
	denying := p.Sandbox("denying").Activate(lab.DefaultAllow(lab.Deny("good.test")))
	postQuantum := lab.ClientHello(&tls.Config{ServerName: "good.test"})
	classic := lab.ClientHello(&tls.Config{ServerName: "good.test", CurvePreferences: []tls.CurveID{tls.X25519}})
	if len(postQuantum) < 1400 {
		t.Fatalf("a ClientHello of %d bytes holds no post-quantum key", len(postQuantum))
	}

	var group errgroup.Group
	group.SetLimit(16)
	try := func(box *lab.Sandbox, how string, first, second []byte) {
		group.Go(func() error {
			if got, err := echoed(t, box, first, second); err != nil || got != (box == allowing) {
				return fmt.Errorf("%s, %s of %d and %d bytes: passed %t, error %w", box.UID, how, len(first), len(second), got, err)
			}
			return nil
		})
	}
	for at := 1; at < len(postQuantum); at++ {
		try(allowing, "segments", postQuantum[:at], postQuantum[at:])
	}
	for at := 1; at < len(classic); at++ {
		try(denying, "segments", classic[:at], classic[at:])
		if at > recordHeader {
			first, second := asTwoRecords(classic, at)
			try(allowing, "records", first, second)
			try(denying, "records", first, second)
		}
	}
	must(t, group.Wait())
}

func echConfigList(t *testing.T, publicName string) []byte {
	key, err := ecdh.X25519().GenerateKey(rand.Reader)
	must(t, err)
	const version, x25519, hkdfSHA256, aes128GCM = 0xfe0d, 0x20, 1, 1
	var b cryptobyte.Builder
	b.AddUint16LengthPrefixed(func(b *cryptobyte.Builder) {
		b.AddUint16(version)
		b.AddUint16LengthPrefixed(func(b *cryptobyte.Builder) {
			b.AddUint8(1) // the config's id
			b.AddUint16(x25519)
			b.AddUint16LengthPrefixed(func(b *cryptobyte.Builder) { b.AddBytes(key.PublicKey().Bytes()) })
			b.AddUint16LengthPrefixed(func(b *cryptobyte.Builder) { b.AddUint16(hkdfSHA256); b.AddUint16(aes128GCM) })
			b.AddUint8(0) // no padding
			b.AddUint8LengthPrefixed(func(b *cryptobyte.Builder) { b.AddBytes([]byte(publicName)) })
			b.AddUint16(0) // no extensions
		})
	})
	return b.BytesOrPanic()
}

func TestWhatCountsAsAName(t *testing.T) {
	t.Parallel()
	p := startPod(t)
	p.World.Serve(echoPort, lab.Echo)
	allowing := p.Sandbox("allowing").Activate(onlyGood)
	denying := p.Sandbox("denying").Activate(lab.DefaultAllow(lab.Deny("good.test")))
	ech := func(outer, inner string) string {
		return string(lab.ClientHello(&tls.Config{ServerName: inner, EncryptedClientHelloConfigList: echConfigList(t, outer)}))
	}

	type outcome struct{ allowing, denying bool }
	named, notNamed, refused := outcome{true, false}, outcome{false, true}, outcome{}
	for preamble, want := range map[string]outcome{
		request("good.test"):                                     named,
		request("GOOD.Test.:7000"):                               named,
		"\r\nPROPFIND /x HTTP/1.1\nhost:good.test\n\n":           named,
		request("good.test\r\nX: " + strings.Repeat("x", 65000)): named,
		ech("good.test", "evil.test"):                            named,

		request("good.test.evil.test"): notNamed,
		request("xgood.test"):          notNamed,
		request(lab.Web):               notNamed,
		"GET / HTTP/1.0\r\n\r\n":       notNamed,
		"GET / HTTP/1.1\r\nX-Host: good.test\r\n\r\nHost: good.test\r\n\r\n": notNamed,
		"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n":                                   notNamed,
		"EHLO good.test\r\n":                                                 notNamed,
		ech("evil.test", "good.test"):                                        notNamed,

		// These need a lease as well: see TestAForwardProxy.
		"GET http://good.test/ HTTP/1.0\r\n\r\n":           refused,
		"GET http://evil.test@good.test/ HTTP/1.0\r\n\r\n": refused,
		"CONNECT good.test:443 HTTP/1.1\r\n\r\n":           refused,

		request("good.test\r\nHost: evil.test"):                     refused,
		"GET http://evil.test/ HTTP/1.1\r\nHost: good.test\r\n\r\n": refused,
		"CONNECT evil.test:443 HTTP/1.1\r\nHost: good.test\r\n\r\n": refused,
		request("good.test\x00.evil.test"):                          refused,
		request("good.test\r\nX: " + strings.Repeat("x", 66000)):    refused,
	} {
		var got outcome
		var err error
		got.allowing, err = echoed(t, allowing, []byte(preamble))
		must(t, err)
		got.denying, err = echoed(t, denying, []byte(preamble))
		must(t, err)
		if got != want {
			t.Errorf("%.70q passes %+v, want %+v", preamble, got, want)
		}
	}
}

func TestSlowClients(t *testing.T) {
	t.Parallel()
	p := startPod(t)
	closed := p.Sandbox("closed").Activate(onlyGood)
	open := p.Sandbox("open").Activate(lab.DefaultAllow(lab.Deny("evil.test"), lab.Allow("good.test")))
	hello := string(lab.ClientHello(&tls.Config{ServerName: "good.test"}))
	halfHello, halfHead := p.dial(open, lab.Web2, 443).send(hello[:100]), p.dial(open, lab.Web2, 80).send("GET / HTTP/1.1\r\nHost: ev")

	// Only towards a leased address may a client stay silent for long.
	closed.Resolves("good.test", lab.Web)
	ahead, neighbour := p.dial(closed, lab.Web, 80), p.dial(closed, lab.Web, 80)
	p.dial(closed, lab.Other, 443).isReset("")

	// Silent clients count as nameless, and are connected. What they say later is still judged.
	denied, steered := p.dial(open, lab.Other, 80), p.dial(open, lab.Other, 80)
	p.Eventually("both silent clients are connected", func() bool { return len(p.World.Connections()) == 2 })
	denied.isReset(request("evil.test"))
	steered.send(request("good.test")).receives("HTTP/1.1 200")
	if got := p.World.Requests(); len(got) != 1 || got[0].Address != lab.Web+":80" {
		t.Errorf("the origins served %+v, want good.test alone, at its own address", got)
	}

	halfHello.isReset("")
	halfHead.isReset("")
	p.Egress.WaitLog("egress denied", `"rule":"incomplete"`)
	ahead.send(request("good.test")).receives("HTTP/1.1 200")
	neighbour.isReset(request("evil.test"))
	if p.World.Dialled(lab.Web2) {
		t.Error("an unfinished preamble was dialled")
	}
}
