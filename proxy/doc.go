// Package proxy enforces host name rules on each TCP connection, without ending
// TLS.
//
// The kernel redirects a subject's TCP here. A connection passes through these
// steps, one file each:
//
//	server.go    accept it (listener.go), find its subject, count it (limits.go)
//	opening.go   hold its first bytes until they show a name or none (sniff*.go)
//	connect.go   judge it, resolve the name and dial (dialer.go)
//	relay.go     move its bytes (buffers.go)
//
// conn.go fences all of them against policy changes. Every verdict comes from
// policy.Evaluator, and every refusal is a TCP reset. socket.go, options.go,
// sockaddr.go and syscalls.go are the thin layer over the kernel's sockets.
package proxy
