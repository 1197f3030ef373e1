package proxy

import (
	"fmt"
	"io"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"
	"golang.org/x/time/rate"

	"fastlet-egress/internal/policy"
)

// Past this rate, a subject's denied requests get a reset in place of a 403.
const (
	rejectionsPerSecond = 20
	rejectionBurst      = 100

	rejectedSubjects = 4096 // how many subjects' rates are tracked
)

// rejectionRates limits how often each subject gets a 403. It is safe for concurrent use.
type rejectionRates struct {
	byUID *lru.Cache[string, *rate.Limiter]
}

func newRejectionRates() rejectionRates {
	byUID, _ := lru.New[string, *rate.Limiter](rejectedSubjects) // fails only for a size below 1
	return rejectionRates{byUID}
}

func (r rejectionRates) allow(uid string) bool {
	limiter, known := r.byUID.Get(uid)
	if !known {
		limiter = rate.NewLimiter(rejectionsPerSecond, rejectionBurst)
		r.byUID.Add(uid, limiter)
	}
	return limiter.Allow()
}

// reject answers a denied HTTP request with a 403 and closes the connection, if the
// operator has asked for that with deny.action. Otherwise it does nothing.
func (c *conn) reject(verdict policy.Verdict) {
	subject, active := c.subject()
	if !active || !subject.Rules.Overlay.Reject || !c.server.rejections.allow(c.uid) {
		return
	}
	if c.upstream != nil && !c.download.abandon() {
		return // bytes have passed already, and a 403 would land among them
	}
	c.setUpstream(nil)
	_ = c.client.SetDeadline(time.Now().Add(c.server.timeouts.flush))
	if _, err := c.client.send(forbidden(verdict)); err != nil {
		return
	}
	c.client.closeWrite()
	// Closing with unread bytes sends a reset, which would fail a client that is still
	// writing its body before it reads the reply.
	_, _ = io.Copy(io.Discard, c.client)
	if c.client.unsent() == 0 {
		c.close()
	}
}

func forbidden(verdict policy.Verdict) []byte {
	body := "The sandbox's egress policy denies this request (rule: " + verdict.PublicRule() + ").\n"
	return fmt.Appendf(nil, "HTTP/1.1 403 Forbidden\r\nContent-Type: text/plain; charset=utf-8\r\nContent-Length: %d\r\n"+
		"Cache-Control: no-store\r\nConnection: close\r\n\r\n%s", len(body), body)
}
