package intercept

import (
	"io"
	"net"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"fastlet-egress/internal/budget"
	"fastlet-egress/internal/events"
)

// openGate pays for everything. A slow client never gets as far as its other methods.
type openGate struct{ Gate }

func (openGate) Charge(budget.Bytes) error { return nil }
func (openGate) Release(budget.Bytes)      {}
func (openGate) Pace(time.Duration)        {}
func (openGate) Record(events.Event)       {}

type pipeConn struct{ net.Conn }

func (c pipeConn) CloseWrite() error { return c.Close() }

func TestSlowClientsAreClosed(t *testing.T) {
	for sent, want := range map[string]struct {
		after time.Duration
		reply string
	}{
		"":                   {10 * time.Minute, ""},
		"GET / HTTP/1.1\r\n": {10 * time.Second, "HTTP/1.1 408"},
	} {
		synctest.Test(t, func(t *testing.T) {
			client, ours := net.Pipe()
			go func() { _ = New(Config{}).Serve(t.Context(), Client{Conn: pipeConn{ours}, Gate: openGate{}}) }() // the client sees how it ends
			start := time.Now()
			if _, err := io.WriteString(client, sent); err != nil {
				t.Fatal(err)
			}
			reply, err := io.ReadAll(client)
			if took := time.Since(start); err != nil || took != want.after || !strings.HasPrefix(string(reply), want.reply) {
				t.Errorf("after %q: %q and %v in %s, want %q in %s", sent, reply, err, took, want.reply, want.after)
			}
		})
	}
}
