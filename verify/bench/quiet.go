package main

import (
	"context"
	"net"
	"sync"
	"time"

	"github.com/miekg/dns"

	"fastlet-egress/verify/lab"
)

// A disturbance is work that goes on beside a quiet sandbox. next prepares one
// round of that work, outside the measurement.
type disturbance func(*pod) (next func() (round func()))

func nothing(l *pod) func() func() {
	return func() func() { return func() { time.Sleep(l.duration) } }
}

func reloading(l *pod) func() func() {
	revisions := l.largeRevisions()
	return func() func() {
		rules := revisions()
		return func() { l.apply(rules) }
	}
}

// flooding keeps far more queries in flight than a sandbox's quota, and does not wait for lost ones.
func (k lookupKind) flooding(l *pod) func() func() {
	box, names := l.crowd(1)[0], k.names(l)
	return func() func() {
		file := names()
		return func() {
			box.MustRun("dnsperf", "-s", l.Gateway(), "-d", file, "-l", seconds(l.duration), "-q", "5000", "-t", "0.1")
		}
	}
}

func (d disturbance) quietLookups(t lab.T, p plan) sampler {
	const pause, patience = 2 * time.Millisecond, 2 * time.Second
	l := startPod(t, p)
	box, next := l.crowd(p.subjects)[0], d(l)
	asker := l.asker(box)
	return func() sample {
		round := next()
		asker.ask("quiet."+allowedZone, patience)
		over, stop := context.WithCancel(context.Background())
		defer stop()
		var waits []float64
		var unanswered float64
		var asking sync.WaitGroup
		asking.Go(func() {
			for len(waits) == 0 || over.Err() == nil {
				waits = append(waits, milliseconds(func() {
					if !asker.ask("quiet."+allowedZone, patience) {
						unanswered++
					}
				}))
				time.Sleep(pause)
			}
		})
		round()
		stop()
		asking.Wait()
		return sample{tail: percentile(waits, 0.99), lost: unanswered}
	}
}

// asker looks up names for one subject, one at a time.
type asker struct{ conn *dns.Conn }

func (l *pod) asker(box *lab.Sandbox) asker {
	dialer := &net.Dialer{LocalAddr: &net.UDPAddr{IP: net.ParseIP(box.IP)}}
	conn, err := box.DialWith(context.Background(), dialer, "udp", lab.HostPort(l.Gateway(), 53))
	l.must(err)
	l.t.Cleanup(func() { conn.Close() })
	return asker{&dns.Conn{Conn: conn}}
}

// ask reports whether the name got an address in time.
func (a asker) ask(name string, patience time.Duration) bool {
	reply, _, err := (&dns.Client{Timeout: patience}).ExchangeWithConn(lab.Query(name, dns.TypeA), a.conn)
	return err == nil && len(reply.Answer) > 0
}
