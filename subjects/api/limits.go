package api

import (
	"context"
	"net"
	"net/http"
	"strings"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/net/netutil"
	"golang.org/x/sync/semaphore"

	"fastlet-egress/internal/budget"
)

const (
	// socketBuffer is asked for in each direction. Left alone, the kernel would let each grow to megabytes.
	socketBuffer = 16 * budget.KiB

	// maxConnections is above what a Fastlet with a full /22 of slots opens at once.
	maxConnections = 2048
	minConnections = 32

	// heapPerBodyByte is what decoding and compiling a policy takes.
	heapPerBodyByte = 32

	// smallRequest is the heap that connectionCost leaves for a request. Hooks,
	// removals and ordinary bindings need no more, so they never wait for memory.
	smallRequest = 128 * budget.KiB

	// memoryPatience is less than the five seconds for which the Fastlet waits.
	memoryPatience = 3 * time.Second
)

// connectionCost is the most that a connection holds for long: its headers and its full socket buffers.
var connectionCost = budget.Cost{Heap: 48 * budget.KiB, Kernel: 5 * socketBuffer}

// connections keeps a listener's open connections within two thirds of an account.
type connections struct {
	account *budget.Account
	limit   int
	open    atomic.Int64

	strangers *strangers
}

func newConnections(account *budget.Account, most int) *connections {
	affordable := account.Most() / 3 * 2 / connectionCost.Total()
	return &connections{account: account, limit: int(min(max(affordable, minConnections), budget.Bytes(most)))}
}

// listen returns a listener that leaves connections past the limit waiting in the kernel's backlog.
func (c *connections) listen(address string) (net.Listener, error) {
	config := net.ListenConfig{Control: func(_, _ string, socket syscall.RawConn) error {
		return socket.Control(func(fd uintptr) { // accepted sockets inherit these
			_ = syscall.SetsockoptInt(int(fd), syscall.SOL_SOCKET, syscall.SO_RCVBUF, int(socketBuffer))
			_ = syscall.SetsockoptInt(int(fd), syscall.SOL_SOCKET, syscall.SO_SNDBUF, int(socketBuffer))
		})
	}}
	listener, err := config.Listen(context.Background(), "tcp", address)
	if err != nil {
		return nil, err
	}
	return netutil.LimitListener(listener, c.limit), nil
}

func (c *connections) track(conn net.Conn, state http.ConnState) {
	switch state {
	case http.StateNew:
		c.open.Add(1)
		c.strangers.add(conn)
		c.account.Force(connectionCost)
	case http.StateClosed:
		c.open.Add(-1)
		c.strangers.remove(conn)
		c.account.Release(connectionCost)
	default: // nothing else changes what is open
	}
}

// crowded reports whether a connection should close after its reply, so that idle ones cannot keep new ones waiting.
func (c *connections) crowded() bool { return int(c.open.Load()) > c.limit/2 }

// limitMemory makes requests with large bodies or replies take turns, within a third of an account.
func limitMemory(account *budget.Account, next http.Handler) http.Handler {
	room := min(max(account.Most()/3, 2*budget.MiB), 256*budget.MiB)
	turns := semaphore.NewWeighted(int64(room))
	return handler(func(w http.ResponseWriter, r *http.Request) error {
		if need := min(heapOf(r), room); need > smallRequest {
			ctx, cancel := context.WithTimeout(r.Context(), memoryPatience)
			defer cancel()
			if turns.Acquire(ctx, int64(need)) != nil {
				w.Header().Set("Connection", "close") // or the server would wait for the unread body
				return refuse(http.StatusServiceUnavailable, "not enough memory: the request needs %s, and other large requests hold the %s that they share", need, room)
			}
			defer turns.Release(int64(need))
			account.Force(budget.Cost{Heap: need})
			defer account.Release(budget.Cost{Heap: need})
		}
		next.ServeHTTP(w, r)
		return nil
	})
}

// heapOf estimates what serving a request takes.
func heapOf(r *http.Request) budget.Bytes {
	switch path := r.URL.Path; {
	case r.ContentLength < 0:
		return heapPerBodyByte * maxBodySize
	case strings.HasPrefix(path, "/_egress/") && (strings.HasSuffix(path, "/policy") || strings.HasSuffix(path, "/preview")):
		return 4*budget.MiB + heapPerBodyByte*budget.Bytes(min(r.ContentLength, maxBodySize)) // a short body can have a whole policy compiled
	case r.Method != http.MethodGet:
		return heapPerBodyByte * budget.Bytes(min(r.ContentLength, maxBodySize))
	case strings.HasPrefix(path, "/_egress/") && !strings.HasSuffix(path, "/explain"):
		return 4 * budget.MiB // a list of subjects, leases or events
	case strings.HasPrefix(path, "/vault/"), strings.HasPrefix(path, "/credential-vault"):
		return 3 * budget.MiB
	case strings.HasPrefix(path, "/policy"), strings.HasPrefix(path, "/sandbox-configs"):
		return 512 * budget.KiB
	}
	return 0
}
