package model

import (
	"bufio"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/miekg/dns"

	"fastlet-egress/verify/lab"
)

const (
	// The proxy takes a client for nameless after 500 ms of silence. A probe that a
	// busy machine has held up for nearly as long proves nothing.
	lateName = 300 * time.Millisecond

	// margin is the silence that is waited for on top of the sentinels.
	margin = 15 * time.Millisecond
)

// probe is one flow on the wire.
type probe struct {
	flow
	lab.Attempt
	begun, spoke time.Time

	stream net.Conn // the socket, or TLS over it
	reader *bufio.Reader
	peer   netip.Addr // where it arrived
}

// Write notes when the first bytes left.
func (p *probe) Write(data []byte) (int, error) {
	size, err := p.Attempt.Write(data)
	if p.spoke.IsZero() {
		p.spoke = time.Now()
	}
	return size, err
}

func (r *run) begin(s *subject, f flow) (*probe, error) {
	p := &probe{flow: f, begun: time.Now(), peer: f.to.Addr()}
	var err error
	p.Attempt, err = s.host.Begin(f.tcp, uint16(r.sourcePort.Add(1)), f.to)
	p.stream = p
	if f.form == clientHello {
		p.stream = tls.Client(p, &tls.Config{ServerName: f.name, RootCAs: r.lab.Roots, CurvePreferences: []tls.CurveID{tls.X25519}})
	}
	p.reader = bufio.NewReaderSize(p.stream, 512)
	return p, err
}

const echoed = "\x00echo"

// answered is the outcome of a request that the proxy has refused with a reply of its own.
const answered lab.Outcome = "403 or 502"

var errAnswered = errors.New(string(answered))

func (p *probe) send() error {
	request := echoed
	if p.form == absoluteTarget {
		request = fmt.Sprintf("GET http://%s:%d/ HTTP/1.1\r\nHost: %[1]s:%[2]d\r\n\r\n", p.name, p.to.Port())
	} else if p.name != "" {
		request = "GET / HTTP/1.1\r\nHost: " + p.name + "\r\n\r\n"
	}
	err := p.SetDeadline(time.Now().Add(lab.Patience))
	if err == nil {
		_, err = io.WriteString(p.stream, request)
	}
	return err
}

func (p *probe) receive() error {
	if p.name == "" {
		_, err := io.ReadFull(p.reader, make([]byte, len(echoed)))
		return err
	}
	if _, err := p.reader.Peek(1); err != nil {
		return err
	}
	response, err := http.ReadResponse(p.reader, nil)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode == http.StatusForbidden || response.StatusCode == http.StatusBadGateway {
		return errAnswered
	}
	greeting, err := io.ReadAll(response.Body)
	_, rest, _ := strings.Cut(string(greeting), " at ")
	at, _, _ := strings.Cut(rest, " ")
	arrived, garbled := netip.ParseAddrPort(at)
	if p.peer = arrived.Addr(); arrived.Port() != p.to.Port() {
		return errors.Join(err, garbled, fmt.Errorf("greeted with %q", greeting))
	}
	return err
}

func (p *probe) exchange() lab.Outcome {
	err := p.send()
	if err == nil {
		err = p.receive()
	}
	if err != nil {
		return lab.OutcomeOf(err)
	}
	return lab.Passes
}

// ask gives an active subject's query one try. That of a subject which has just
// been closed can be lost to the sweep that ends its flows, and is sent again.
func (s *subject) ask(network, server string, query *dns.Msg) (answer lab.Answer) {
	wait := lab.Patience
	if !s.active() {
		wait = time.Second
	}
	var err error
	for range lab.Patience / wait {
		if answer, err = s.host.Exchange(network, server, query, wait); err == nil {
			return answer
		}
	}
	s.run.t.Fatalf("step %d: %s: %s over %s at %s: %v", s.run.step, s.uid, query.Question[0].Name, network, server, err)
	return answer
}

// trial is a probe, and what the reference expects of it.
type trial struct {
	*probe
	subject *subject
	flow    flow
	open    *openFlow // nil for a new flow
	want    verdict
	got     lab.Outcome
}

// start sends the first packet and, if an answer is due, waits for that.
func (t *trial) start() {
	if t.open != nil {
		t.probe = t.open.probe
	} else if p, err := t.subject.run.begin(t.subject, t.flow); err != nil {
		t.got = lab.OutcomeOf(err)
		return
	} else {
		t.probe = p
	}
	if t.want.outcome != lab.Dropped {
		t.got = t.exchange()
	} else if t.open != nil || !t.tcp {
		if err := t.send(); err != nil {
			t.got = lab.OutcomeOf(err)
		}
	}
}

// heard tells the proxy's own refusal of a request on an open connection from an origin's reply.
func (t *trial) heard() lab.Outcome {
	got := t.Heard()
	if got == lab.Passes && t.open != nil && t.name != "" && errors.Is(t.receive(), errAnswered) {
		return answered
	}
	return got
}

func (t *trial) agrees() bool {
	if t.open != nil && t.tcp && !t.want.passes() {
		return t.got == lab.Reset || t.got == lab.Stalled || t.got == answered
	}
	// Refusals are rate-limited, so under deny.action reject a denied flow may get one or not.
	reject := t.subject.run.overlay.reject
	if t.want.outcome == lab.Dropped && t.got == lab.Reset {
		return reject
	}
	if t.want.outcome == lab.Reset && t.got == answered {
		return reject || t.subject.mayRead(t.flow)
	}
	return t.got == t.want.outcome && (!t.want.passes() || slices.Contains(t.want.peers, t.peer))
}

func (t *trial) spokeLate() bool {
	return t.open == nil && t.probe != nil && t.name != "" && t.spoke.Sub(t.begun) > lateName
}

// runTrials runs all at once. A probe counts as dropped only after traffic that
// was sent later has made the round: a DNS query through the sandbox's link and
// the daemon, echoes from the world's servers, and another query for the way back.
func (r *run) runTrials(trials []*trial) {
	var started sync.WaitGroup
	for _, t := range trials {
		started.Go(t.start)
	}
	started.Wait()

	sentinels := func() {
		for _, s := range r.subjects {
			query := lab.Query("sentinel.invalid", dns.TypeTXT)
			query.Opcode = dns.OpcodeStatus // answered under any policy, and with no upstream
			s.ask("udp", lab.Resolver1, query)
		}
	}
	sentinels()
	r.lab.World.Drain()
	time.Sleep(margin)
	sentinels()
	for _, t := range trials {
		if t.got == "" {
			t.got = t.heard()
		}
	}
}
