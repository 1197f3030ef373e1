package proxy

import (
	"net/http"

	lru "github.com/hashicorp/golang-lru/v2"
	"golang.org/x/time/rate"

	"fastlet-egress/internal/policy"
	"fastlet-egress/proxy/intercept"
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
	if !c.dropUpstream() {
		return // a 403 would land among the bytes that have passed
	}
	if _, err := c.client.send(intercept.HTTP1Reply(http.StatusForbidden, intercept.DenialText(verdict), true, true)); err == nil {
		c.finish()
	}
}
