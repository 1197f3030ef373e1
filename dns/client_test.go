package dns

import (
	"errors"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/miekg/dns"

	"fastlet-egress/internal/resolver/resolvertest"
)

// client is one socket of a sandbox.
type client struct {
	*dns.Conn
	t testing.TB
}

func pack(t testing.TB, msg *dns.Msg) []byte {
	t.Helper()
	packet, err := msg.Pack()
	if err != nil {
		t.Fatal(err)
	}
	return packet
}

func unpack(t testing.TB, packet []byte) *dns.Msg {
	t.Helper()
	msg := new(dns.Msg)
	if err := msg.Unpack(packet); err != nil {
		t.Fatalf("%v in %x", err, packet)
	}
	return msg
}

func (c client) send(packet []byte) {
	c.t.Helper()
	if _, err := c.Write(packet); err != nil {
		c.t.Fatal(err)
	}
}

func (c client) post(name string) { c.send(pack(c.t, question(name, dns.TypeA))) }

func (c client) tryReceive() ([]byte, error) {
	_ = c.SetReadDeadline(time.Now().Add(resolvertest.Patience))
	return c.ReadMsgHeader(nil)
}

func (c client) receive() []byte {
	c.t.Helper()
	packet, err := c.tryReceive()
	if err != nil {
		c.t.Fatal(err)
	}
	return packet
}

func (c client) exchange(query *dns.Msg) *dns.Msg {
	c.t.Helper()
	c.send(pack(c.t, query))
	reply := unpack(c.t, c.receive())
	if reply.Id != query.Id || !reply.Response || !slices.Equal(reply.Question, query.Question) {
		c.t.Fatalf("asked %v, got %v", query, reply)
	}
	return reply
}

// expect asks, and compares the reply as brief writes it.
func (c client) expect(name string, qtype uint16, want string) {
	c.t.Helper()
	if got := brief(c.exchange(question(name, qtype))); got != want {
		c.t.Errorf("%s %s: got %q, want %q", name, dns.Type(qtype), got, want)
	}
}

func (c client) expectClosed() {
	c.t.Helper()
	if packet, err := c.tryReceive(); err == nil || errors.Is(err, os.ErrDeadlineExceeded) {
		c.t.Fatalf("the connection is open: %x, %v", packet, err)
	}
}

func brief(reply *dns.Msg) string {
	parts := []string{dns.RcodeToString[reply.Rcode]}
	for _, rr := range slices.Concat(reply.Answer, reply.Ns) {
		parts = append(parts, strings.ReplaceAll(strings.Replace(rr.String(), "\tIN", "", 1), "\t", " "))
	}
	return strings.Join(parts, "; ")
}

// Replies, as brief writes them.
const (
	denied    = "NXDOMAIN; . 5 SOA egress.invalid. . 1 5 5 5 5"
	addrOfA   = "NOERROR; a.test. 60 A 192.0.2.1"
	servfail  = "SERVFAIL"
	noSubject = "NXDOMAIN"
)
