package lab

import (
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/miekg/dns"
)

// Resolver is a DNS server in the World, on port 53 over UDP and TCP.
type Resolver struct {
	Address string
	Zone    *Zone

	answer    atomic.Pointer[AnswerFunc]
	questions journal[Question]
}

// AnswerFunc replies to a query with one question. A nil reply is silence.
type AnswerFunc func(query *dns.Msg) *dns.Msg

// Question is a query that reached a resolver.
type Question struct {
	Name string // in lower case, without the final dot
	Type uint16
	TCP  bool
	EDNS *dns.OPT
}

// AddResolver starts one more resolver, at any free IPv4 address.
func (w *World) AddResolver(address string, zone *Zone) *Resolver {
	w.lab.t.Helper()
	w.AddAddress(address)
	r := &Resolver{Address: address, Zone: zone}
	r.Resume()
	at := HostPort(address, 53)
	packets := w.ListenUDP(at)
	w.lab.must(packets.SetReadBuffer(4 << 20))
	for _, server := range []*dns.Server{{PacketConn: packets, UDPSize: 4096}, {Listener: w.Listen(at)}} {
		var wg sync.WaitGroup
		started := make(chan error, 2)
		server.Handler = dns.HandlerFunc(r.serve)
		server.NotifyStartedFunc = func() { started <- nil }
		wg.Go(func() { started <- server.ActivateAndServe() })
		w.lab.must(<-started)
		w.lab.t.Cleanup(func() {
			_ = server.Shutdown() // fails only if it has stopped
			wg.Wait()
		})
	}
	return r
}

// Handle has answer reply from now on. It may block, and call Zone.Answer.
func (r *Resolver) Handle(answer AnswerFunc) { r.answer.Store(&answer) }

// Silence stops the replies. Questions are still recorded.
func (r *Resolver) Silence() { r.Handle(func(*dns.Msg) *dns.Msg { return nil }) }

// Fail replies to everything with an error code.
func (r *Resolver) Fail(rcode int) {
	r.Handle(func(query *dns.Msg) *dns.Msg { return new(dns.Msg).SetRcode(query, rcode) })
}

// Resume goes back to answering from the zone.
func (r *Resolver) Resume() { r.Handle(r.Zone.Answer) }

// Questions lists what was asked, oldest first.
func (r *Resolver) Questions() []Question { return r.questions.all() }

// Asked counts the questions for a name, of any type.
func (r *Resolver) Asked(name string) int {
	name = plainName(name)
	return len(slices.DeleteFunc(r.Questions(), func(q Question) bool { return q.Name != name }))
}

func (r *Resolver) serve(out dns.ResponseWriter, query *dns.Msg) {
	if len(query.Question) != 1 {
		return
	}
	tcp, edns := out.LocalAddr().Network() == "tcp", query.IsEdns0()
	r.questions.add(Question{plainName(query.Question[0].Name), query.Question[0].Qtype, tcp, edns})
	reply := (*r.answer.Load())(query)
	if reply == nil {
		return
	}
	size := dns.MinMsgSize
	if edns != nil {
		size = int(edns.UDPSize())
		if reply.IsEdns0() == nil {
			reply.SetEdns0(4096, edns.Do())
		}
	}
	if tcp {
		size = dns.MaxMsgSize
	}
	reply.Truncate(size)
	_ = out.WriteMsg(reply) // the client may have given up
}

func plainName(name string) string { return strings.TrimSuffix(dns.CanonicalName(name), ".") }
