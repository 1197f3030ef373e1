package intercept

import (
	"errors"
	"io"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"fastlet-egress/internal/budget"
)

// writeLog is the client's connection and the gate of a gatherer.
type writeLog struct {
	Conn
	Gate

	mu             sync.Mutex
	writes         []string
	spare, charged budget.Bytes
	err            error
}

func (l *writeLog) Write(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.writes = append(l.writes, string(p))
	return len(p), l.err
}

func (l *writeLog) CloseWrite() error {
	_, err := l.Write([]byte("FIN"))
	return err
}

func (l *writeLog) ChargeIfSpare(amount budget.Bytes) bool {
	l.Release(-min(amount, l.spare))
	return amount <= l.spare
}

func (l *writeLog) Release(amount budget.Bytes) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.charged -= amount
}

func TestGatheredWritesKeepTheirOrderAndNeverWaitLong(t *testing.T) {
	record, huge := strings.Repeat("r", bufferSize), strings.Repeat("h", gatherSize+1)
	for what, c := range map[string]struct {
		hold         int32
		spare        budget.Bytes
		writes, want []string
	}{
		"none is announced":       {0, gatherSize, []string{"a", "b"}, []string{"a", "b"}},
		"two are announced":       {2, gatherSize, []string{"a", "b", "c", "d"}, []string{"abc", "d"}},
		"the last never comes":    {2, gatherSize, []string{"a", "b"}, []string{"ab"}},
		"the buffer fills":        {9, gatherSize, []string{record, record, record, "a"}, []string{record + record + record, "a"}},
		"one is too large":        {9, gatherSize, []string{"a", huge, "b"}, []string{"a", huge, "b"}},
		"no memory is left spare": {2, 0, []string{"a", "b"}, []string{"a", "b"}},
	} {
		synctest.Test(t, func(t *testing.T) {
			log := &writeLog{spare: c.spare}
			g := &gatherer{Conn: log, gate: log}
			g.hold(c.hold)
			for _, text := range c.writes {
				if n, err := io.WriteString(g, text); n != len(text) || err != nil {
					t.Fatalf("%s: wrote %d bytes: %v", what, n, err)
				}
			}
			time.Sleep(gatherDelay)
			synctest.Wait()
			if !slices.Equal(log.writes, c.want) || log.charged != 0 {
				t.Errorf("%s: got %.9q with %s still charged, want %.9q", what, log.writes, log.charged, c.want)
			}
		})
	}
}

func TestAWriteThatWaitsPrecedesTheEndAndReportsItsFailure(t *testing.T) {
	log := &writeLog{spare: gatherSize, err: io.ErrClosedPipe}
	g := &gatherer{Conn: log, gate: log}
	g.hold(1)
	_, _ = io.WriteString(g, "last")
	_ = g.CloseWrite()
	if _, err := io.WriteString(g, "late"); !errors.Is(err, log.err) || !slices.Equal(log.writes, []string{"last", "FIN"}) {
		t.Errorf("got %q, and then %v", log.writes, err)
	}
}
