//go:build memory

package memory

import (
	"context"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/miekg/dns"

	"fastlet-egress/verify/lab"
)

var everyName = lab.DefaultDeny(lab.Allow("*.test"))

// lookUp reports whether a name got an answer, which may be truncated, and not a refusal.
func lookUp(box *lab.Sandbox, name string) bool {
	answer, err := box.Exchange("udp", lab.Gateway, lab.Query(name, dns.TypeA), lab.Patience)
	return err == nil && answer.Rcode == dns.RcodeSuccess
}

// burst sends count lookups for large answers at once, and returns how many were answered.
// It stops waiting for the rest when ctx ends, or when nothing has come for a while.
func burst(ctx context.Context, box *lab.Sandbox, first, count int) (answered int) {
	socket, err := box.DialContext(ctx, "udp", lab.HostPort(lab.Gateway, 53))
	if err != nil {
		return 0
	}
	defer socket.Close()
	defer context.AfterFunc(ctx, func() { socket.Close() })()
	_ = socket.(*net.UDPConn).SetReadBuffer(1 << 20) // a lost reply only makes the wait longer
	conn := &dns.Conn{Conn: socket}
	for n := range count {
		_ = conn.WriteMsg(lab.Query(longName(first+n, slowDomain), dns.TypeA)) // the daemon may be down
	}
	for range count {
		wait := lab.Patience / 2
		if answered > 0 {
			wait = 4 * slowAnswerDelay // the daemon may have dropped the other queries
		}
		_ = conn.SetReadDeadline(time.Now().Add(wait))
		reply, err := conn.ReadMsg()
		if err != nil {
			break
		}
		if reply.Rcode == dns.RcodeSuccess {
			answered++
		}
	}
	return answered
}

func TestBurstsOfLargeAnswers(t *testing.T) {
	t.Parallel()
	for _, sandboxes := range []int{1, 8} {
		t.Run(fmt.Sprint(sandboxes, "_sandboxes"), func(t *testing.T) {
			t.Parallel()
			if sandboxes > 1 {
				skipIfShort(t)
			}
			const lookups = 256
			p := startPod(t)
			boxes := p.sandboxes(sandboxes, everyName)
			served := inParallel(len(boxes), func(n int) bool { return burst(t.Context(), boxes[n], n*lookups, lookups) > 0 })
			if served == 0 {
				t.Error("no lookup was answered")
			}
			p.awaitSteadyUsage()
			p.checkSurvives()
		})
	}
}

func TestLargeLeaseBooks(t *testing.T) {
	t.Parallel()
	for name, load := range map[string]struct {
		sandboxes int
		domain    string
		policy    string
	}{
		"long_chains":    {5, chainDomain, everyName},
		"many_addresses": {24, wideDomain, everyName},
		// Each port of each address is a lease element.
		"many_ports": {12, wideDomain, lab.DefaultDeny(lab.Allow("*.test", 1, 3, 5, 443))},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			if load.domain != chainDomain {
				skipIfShort(t)
			}
			p := startPod(t)
			var holders []*lab.Sandbox
			for _, box := range p.sandboxes(load.sandboxes, load.policy) {
				if lookUp(box, longName(0, load.domain)) {
					holders = append(holders, box)
					lookUp(box, longName(1, load.domain))
				}
			}
			if len(holders) == 0 {
				t.Fatal("no lookup was answered")
			}
			holders[0].Passes("198.18.0.1", 443)
			p.awaitBooks(holders)
			t.Logf("%d of %d sandboxes got leases", len(holders), load.sandboxes)
			p.checkSurvives()
			holders[0].Passes("198.18.0.1", 443)
		})
	}
}

// awaitBooks waits for the lazy write of each sandbox's lease book.
func (p *pod) awaitBooks(boxes []*lab.Sandbox) {
	p.t.Helper()
	for _, box := range boxes {
		p.Eventually("the lease book of "+box.UID+" is stored", func() bool {
			_, err := os.Stat(filepath.Join(p.Egress.StateDir, "leases", box.UID+".json"))
			return err == nil || !p.Egress.Running()
		})
	}
}

// A policy change can multiply the lease elements with no lookup at all.
func TestPoliciesThatMultiplyLeases(t *testing.T) {
	skipIfShort(t)
	t.Parallel()
	p := startPod(t)
	boxes := p.sandboxes(12, everyName)
	for _, box := range boxes {
		lookUp(box, "0."+wideDomain)
	}
	boxes[0].Passes("198.18.0.1", 443)
	for _, box := range boxes {
		p.accepted(box.PutPolicy(lab.DefaultDeny(lab.Allow("*.test", oddPorts(256)...))))
	}
	p.checkSurvives()
}

// askWithoutReading sends queries for large answers over TCP, and reads none of the replies.
func askWithoutReading(ctx context.Context, box *lab.Sandbox) (net.Conn, error) {
	const queries = 64
	socket, err := box.DialWith(ctx, smallBuffers, "tcp", lab.HostPort(lab.Gateway, 53))
	if err != nil {
		return nil, err
	}
	conn := &dns.Conn{Conn: socket}
	for range queries {
		if err := conn.WriteMsg(lab.Query("0."+wideDomain, dns.TypeA)); err != nil {
			socket.Close()
			return nil, err
		}
	}
	return socket, nil
}

func TestDNSClientsThatDoNotRead(t *testing.T) {
	skipIfShort(t)
	t.Parallel()
	const connections = 32
	p := startPod(t)
	boxes := p.sandboxes(8, everyName)
	p.hold(len(boxes)*connections, func(n int) (net.Conn, error) { return askWithoutReading(t.Context(), boxes[n%len(boxes)]) })
	p.awaitSteadyUsage()
	p.checkSurvives()
}

// Every denied lookup is an event, a log line and an alert for a webhook that never answers.
func TestEventsOfManySandboxes(t *testing.T) {
	skipIfShort(t)
	t.Parallel()
	const lookups = 600 // more than a journal keeps
	p := newPod(t, lab.Limits{Memory: memoryLimit})
	p.World.Listen(":9999")
	p.start(lab.Settings{"DENY_WEBHOOK": "http://" + lab.HostPort(lab.Other, 9999)})
	boxes := p.sandboxes(32, lab.DefaultDeny())
	inParallel(len(boxes), func(box int) bool {
		for n := 0; n < lookups && p.Egress.Running(); n++ {
			lookUp(boxes[box], longName(n, "denied.test."))
		}
		return true
	})
	readers := inParallel(16, func(int) bool { return p.API.Get("/_egress/v1/events?tail=0").Status == 200 })
	if readers == 0 {
		t.Error("nobody got the events")
	}
	p.checkSurvives()
}
