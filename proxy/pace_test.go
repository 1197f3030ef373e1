package proxy

import (
	"context"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"fastlet-egress/proxy/intercept"
)

// stoppingPacer adds up box-a's work, and makes box-a wait while stop is locked.
type stoppingPacer struct {
	stop    sync.RWMutex
	waiting atomic.Int32
	work    atomic.Int64
}

func (p *stoppingPacer) Charge(string, time.Duration) time.Duration { return 0 }

func (p *stoppingPacer) Wait(_ context.Context, uid string, work time.Duration) error {
	if uid == "box-a" {
		p.waiting.Add(1)
		p.stop.RLock()
		defer p.stop.RUnlock()
		p.waiting.Add(-1)
		p.work.Add(int64(work))
	}
	return nil
}

func TestANoisySubjectWaitsAlone(t *testing.T) {
	var p stoppingPacer
	w := newWeb(t, intercept.Config{}, func(s *Server) { s.pacer = &p })
	w.setVault(secret, bearer, "api.test")
	w.bind(boxB, "deny", "allow other.test")
	relayed, relayedOrigin := w.passes(boxA, apiHTTPS, hello("other.test"))
	decrypted := w.open("api.test", apiHTTPS).send(request("api.test"))
	decryptedOrigin := w.acceptTLS("api.test").expect(get("/", "api.test", injected)).send(ok)
	decrypted.expect(ok)

	p.stop.Lock()
	resume := sync.OnceFunc(p.stop.Unlock)
	defer resume()
	relayedOrigin.send("more")
	decrypted.send(request("api.test"))
	w.connect(boxA, apiHTTPS).send(hello("other.test"))
	eventually(t, "a download, a request and a new connection wait", func() bool { return p.waiting.Load() == 3 })
	w.passes(boxB, apiHTTPS, hello("other.test"))
	w.wantDialled(apiHTTPS, apiHTTPS, apiHTTPS)

	resume()
	relayed.expect("more")
	w.accept()
	decryptedOrigin.expect(get("/", "api.test", injected))

	before, data := p.work.Load(), noise(1<<20)
	go relayedOrigin.Write([]byte(data)) //nolint:errcheck // the client notices
	relayed.expect(data)
	if work := time.Duration(p.work.Load() - before); work < 1024*relayWorkPerKiB {
		t.Errorf("a download of 1 MiB counted as %s", work)
	}
}
