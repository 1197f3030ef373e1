// Package proxy enforces host name rules on each TCP connection, without
// terminating TLS.
//
// The kernel redirects a subject's TCP connections here. conn.go takes each
// connection through these steps:
//
//	accept         server.go    find its subject and count it (registry.go)
//	read the name  preamble.go  hold its first bytes until they show a host name or none (sniff*.go)
//	judge          judge.go     ask policy.Evaluator, and ask again when the policy changes
//	dial           dial.go      choose an address and connect to it through a Dialer (fallback.go)
//	relay          relay.go     copy bytes both ways (pump.go) and pass on how each side ended
//
// If an HTTP rule or a credential binding needs the connection's requests, package intercept
// takes the place of the last two steps, and dials through gate.go. Its origin connections may
// outlive their client (spares.go). With a chained proxy, dialling goes through chained.go.
//
// A connection that is refused gets a TCP reset, or a 403 (reject.go). One that is allowed
// is reported to the flow records (flow.go).
//
// Subjects share the relays (quotas.go), the socket buffers (tuner.go) and the source ports
// (sourceports.go). Each is charged to the subject and to the memory budget before it is used.
// They also share the CPU (pace.go).
package proxy
