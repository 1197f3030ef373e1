package endurance

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"sync"
	"testing"
	"time"

	"fastlet-egress/verify/lab"
)

// repeat calls do in the background, with a pause between calls. The function it
// returns stops that, and fails the test unless do ran and never failed.
func repeat(t *testing.T, what string, pause time.Duration, do func(n int) error) (verify func()) {
	stop, done := make(chan struct{}), make(chan struct{})
	calls := 0
	go func() {
		defer close(done)
		for {
			if err := do(calls); err != nil {
				t.Errorf("%s, number %d: %v", what, calls, err)
				return
			}
			calls++
			select {
			case <-stop:
				return
			case <-time.After(pause):
			}
		}
	}()
	verify = sync.OnceFunc(func() {
		close(stop)
		<-done
		t.Logf("%s: %d times", what, calls)
	})
	t.Cleanup(verify)
	return verify
}

// stream has numbered blocks echoed over conn. Each must come back whole and in
// order, so over UDP one packet lost in either direction fails the test.
func stream(t *testing.T, conn net.Conn, size int) (verify func()) {
	what := fmt.Sprintf("echo over %s from %v", conn.RemoteAddr().Network(), conn.RemoteAddr())
	return repeat(t, what, 2*time.Millisecond, func(n int) error {
		return echoed(conn, bytes.Repeat(binary.BigEndian.AppendUint64(nil, uint64(n)), size/8))
	})
}

func echoed(conn net.Conn, block []byte) error {
	if err := conn.SetDeadline(time.Now().Add(lab.Patience)); err != nil {
		return err
	}
	if _, err := conn.Write(block); err != nil {
		return err
	}
	back := make([]byte, len(block))
	if _, err := io.ReadFull(conn, back); err != nil {
		return err
	}
	if !bytes.Equal(back, block) {
		return fmt.Errorf("sent %.32q, got back %.32q", block, back)
	}
	return nil
}
