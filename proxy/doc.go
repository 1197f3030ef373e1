// Package proxy enforces host name rules on each TCP connection, without ending
// TLS.
//
// The kernel redirects a subject's TCP here. A connection passes through these
// steps, one file each:
//
//	server.go    accept it, find its subject, count it against the limits (limits.go)
//	opening.go   hold its first bytes until they show a name or none (sniff*.go)
//	connect.go   judge it, resolve the name and dial
//	relay.go     move its bytes (buffers.go, syscalls.go)
//
// conn.go fences all of them against policy changes. Every verdict comes from
// policy.Evaluator, and every refusal is a TCP reset.
package proxy
