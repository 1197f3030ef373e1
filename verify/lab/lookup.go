package lab

import (
	"context"
	"crypto/tls"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"time"

	"github.com/miekg/dns"
)

// Answer is a DNS reply.
type Answer struct {
	*dns.Msg
	Size int // on the wire
}

// Code names the response code, such as "NXDOMAIN".
func (a Answer) Code() string { return dns.RcodeToString[a.Rcode] }

// Addresses lists the A and AAAA records of the answer section.
func (a Answer) Addresses() []string {
	var addresses []string
	for _, record := range a.Answer {
		if kind := record.Header().Rrtype; kind == dns.TypeA || kind == dns.TypeAAAA {
			addresses = append(addresses, dns.Field(record, 1))
		}
	}
	return addresses
}

// Query builds a plain query, without EDNS.
func Query(name string, kind uint16) *dns.Msg { return new(dns.Msg).SetQuestion(dns.Fqdn(name), kind) }

// Exchange sends one query to port 53 of a server over "udp" or "tcp", with no
// retry, from any goroutine.
func (h *Host) Exchange(network, server string, query *dns.Msg, wait time.Duration) (Answer, error) {
	ctx, cancel := context.WithTimeout(context.Background(), wait)
	defer cancel()
	socket, err := h.DialContext(ctx, network, HostPort(server, 53))
	if err != nil {
		return Answer{}, err
	}
	defer socket.Close()
	if err := socket.SetDeadline(time.Now().Add(wait)); err != nil {
		return Answer{}, err
	}
	conn := &dns.Conn{Conn: socket, UDPSize: dns.MaxMsgSize}
	if err := conn.WriteMsg(query); err != nil {
		return Answer{}, err
	}
	wire, err := conn.ReadMsgHeader(nil)
	if err != nil {
		return Answer{}, err
	}
	answer := Answer{Msg: new(dns.Msg), Size: len(wire)}
	if err := answer.Unpack(wire); err != nil {
		return Answer{}, err
	}
	if answer.Id != query.Id {
		return Answer{}, fmt.Errorf("reply has ID %d, query had %d", answer.Id, query.Id)
	}
	return answer, nil
}

// Ask sends a query to the host's name server, which has to reply. That is the
// gateway for a sandbox, and Resolver1 for the pod.
func (h *Host) Ask(network string, query *dns.Msg) Answer {
	h.lab.t.Helper()
	answer, err := h.Exchange(network, h.nameserver, query, Patience)
	if err != nil {
		h.lab.t.Fatalf("%s: query %v: %v", h, query.Question, err)
	}
	return answer
}

// Lookup asks for a name's A records over UDP.
func (h *Host) Lookup(name string) Answer {
	h.lab.t.Helper()
	return h.Ask("udp", Query(name, dns.TypeA))
}

// Resolves stops the test unless the name has exactly these IPv4 addresses.
func (h *Host) Resolves(name string, addresses ...string) {
	h.lab.t.Helper()
	answer := h.Lookup(name)
	got, want := slices.Sorted(slices.Values(answer.Addresses())), slices.Sorted(slices.Values(addresses))
	if answer.Rcode != dns.RcodeSuccess || !slices.Equal(got, want) {
		h.lab.t.Fatalf("%s: %s: got %s %v, want %v", h, name, answer.Code(), got, want)
	}
}

// NXDomain stops the test unless the name gets NXDOMAIN.
func (h *Host) NXDomain(name string) {
	h.lab.t.Helper()
	if answer := h.Lookup(name); answer.Rcode != dns.RcodeNameError {
		h.lab.t.Fatalf("%s: %s: got %s %v, want NXDOMAIN", h, name, answer.Code(), answer.Addresses())
	}
}

// Get fetches a URL on a new connection, from any goroutine. It asks the host's
// name server, trusts the lab's CA and prefers HTTP/2.
func (h *Host) Get(url string) Reply {
	transport := &http.Transport{
		DialContext: h.dialName, TLSClientConfig: &tls.Config{RootCAs: h.lab.Roots},
		ForceAttemptHTTP2: true, DisableKeepAlives: true,
	}
	defer transport.CloseIdleConnections()
	request, err := http.NewRequest(http.MethodGet, url, nil)
	if err != nil {
		return Reply{Err: err, t: h.lab.t, request: url}
	}
	return send(h.lab.t, &http.Client{Transport: transport, Timeout: Patience}, request)
}

func (h *Host) dialName(ctx context.Context, network, address string) (net.Conn, error) {
	name, port, err := net.SplitHostPort(address)
	if err != nil {
		return nil, err
	}
	if _, err := netip.ParseAddr(name); err == nil {
		return h.DialContext(ctx, network, address)
	}
	answer, err := h.Exchange("udp", h.nameserver, Query(name, dns.TypeA), Patience)
	if err != nil {
		return nil, err
	}
	if len(answer.Addresses()) == 0 {
		return nil, fmt.Errorf("%s has no address: %s", name, answer.Code())
	}
	return h.DialContext(ctx, network, net.JoinHostPort(answer.Addresses()[0], port))
}
