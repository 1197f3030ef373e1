package main

import (
	"context"
	"encoding/binary"
	"fmt"
	"net"
	"sync"
	"time"

	"github.com/miekg/dns"
	"golang.org/x/sys/unix"

	"fastlet-egress/verify/lab"
)

// A noise builds a pod in which work can go on beside a quiet sandbox. next prepares
// one round of that work, outside the measurement.
type noise func(lab.T, plan) (l *pod, next func() (round func()))

func always(round func()) func() func() { return func() func() { return round } }

func silence(t lab.T, p plan) (*pod, func() func()) {
	return startPod(t, p), always(func() { time.Sleep(p.duration) })
}

func reloading(t lab.T, p plan) (*pod, func() func()) {
	l := startPod(t, p)
	revisions := l.largeRevisions()
	return l, func() func() {
		rules := revisions()
		return func() { l.apply(rules) }
	}
}

// flood keeps far more queries in flight than a sandbox's quota, and does not wait for lost ones.
func (k lookupKind) flood(transport string) noise {
	return func(t lab.T, p plan) (*pod, func() func()) {
		l := startPod(t, p)
		box, names := l.crowd(1)[0], k.names(l)
		return l, func() func() {
			file := names()
			return func() {
				box.MustRun("dnsperf", "-m", transport, "-s", l.Gateway(), "-d", file, "-l", seconds(l.duration), "-q", "5000", "-t", "0.1")
			}
		}
	}
}

// Each of these sandboxes asks for a new name in every floodInterval. That is harmless
// alone, and together more than 500m can answer.
const (
	floodingSandboxes = 16
	floodInterval     = 5 * time.Millisecond
)

func manyFloods(t lab.T, p plan) (*pod, func() func()) {
	l := startPod(t, p)
	var askers []asker
	for _, box := range l.crowd(min(floodingSandboxes, p.subjects)) {
		askers = append(askers, l.asker(box))
	}
	asked := 0
	return l, always(func() {
		began := time.Now()
		for due := began; due.Sub(began) < l.duration; due = due.Add(floodInterval) {
			time.Sleep(time.Until(due))
			for _, a := range askers {
				asked++
				l.must(a.conn.WriteMsg(lab.Query(fmt.Sprintf("n%d.%s", asked, allowedZone), dns.TypeA)))
			}
		}
	})
}

func relayFlood(t lab.T, p plan) (*pod, func() func()) {
	ld, _ := relay(egressRelays).start(t, p, 0)
	return ld.pod, always(func() { ld.connect() })
}

func downloadFlood(t lab.T, p plan) (*pod, func() func()) {
	ld, _ := relay(egressRelays).start(t, p, 0)
	return ld.pod, always(func() { ld.gigabitsPerSecond(0) })
}

func requestFlood(t lab.T, p plan) (*pod, func() func()) {
	ld := decryptor(egressDecrypts).start(t, p)
	return ld.pod, always(func() { ld.keptAliveRequests(nil) })
}

func handshakeFlood(t lab.T, p plan) (*pod, func() func()) {
	ld := decryptor(egressDecrypts).start(t, p)
	return ld.pod, always(func() { ld.handshakesPerSecond() })
}

// quietLookups measures a sandbox that sends a lookup in every interval beside the noise.
func (n noise) quietLookups(interval time.Duration) method {
	return func(t lab.T, p plan) sampler {
		l, next := n(t, p)
		quiet := newQuietSandbox(l, l.crowd(max(1, p.subjects-l.made))[0], interval)
		return func() sample {
			round := next()
			waits, unanswered := quiet.askDuring(round)
			return sample{tail: percentile(waits, 0.99), lost: float64(unanswered)}
		}
	}
}

const quietPatience = 2 * time.Second

// quietSandbox sends a lookup in every interval, whether or not the last has been answered,
// so that a stall counts for every lookup that falls into it. Every second name is new.
type quietSandbox struct {
	*pod
	conn     *net.UDPConn
	interval time.Duration
	asked    int // the low bits are the next query's ID
}

func newQuietSandbox(l *pod, box *lab.Sandbox, interval time.Duration) *quietSandbox {
	conn := l.asker(box).conn.Conn.(*net.UDPConn)
	raw, err := conn.SyscallConn()
	l.must(err)
	// The kernel notes when a reply arrives. This process also makes the noise, and may read the reply late.
	l.must(raw.Control(func(fd uintptr) { err = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_TIMESTAMPNS, 1) }))
	l.must(err)
	return &quietSandbox{pod: l, conn: conn, interval: interval}
}

// askDuring returns each lookup's wait in milliseconds. A lookup that got no address counts as quietPatience.
func (q *quietSandbox) askDuring(round func()) (waits []float64, unanswered int) {
	q.must(q.conn.SetReadDeadline(time.Time{}))
	over, stop := context.WithCancel(context.Background())
	defer stop()
	var sent map[uint16]time.Time
	var sending sync.WaitGroup
	sending.Go(func() { sent = q.send(over) })
	replies := make(chan quietReply, 1<<16)
	go q.receive(replies) // ends with the read deadline, or when the socket is closed
	round()
	stop()
	sending.Wait()

	q.must(q.conn.SetReadDeadline(time.Now().Add(quietPatience)))
	for reply := range replies {
		if at, ours := sent[reply.id]; ours {
			waits = append(waits, reply.arrived.Sub(at).Seconds()*1000)
			delete(sent, reply.id)
		}
		if len(sent) == 0 {
			q.must(q.conn.SetReadDeadline(time.Now()))
		}
	}
	for range sent {
		waits = append(waits, quietPatience.Seconds()*1000)
	}
	return waits, len(sent)
}

// send returns when each query left, by its ID.
func (q *quietSandbox) send(ctx context.Context) map[uint16]time.Time {
	const firstNewName = 100_000_000 // past the names of any flood
	sent := map[uint16]time.Time{}
	for due := time.Now(); len(sent) == 0 || ctx.Err() == nil; due = due.Add(q.interval) {
		time.Sleep(time.Until(due))
		name := "quiet." + allowedZone
		if q.asked%2 == 1 {
			name = fmt.Sprintf("q%d.%s", firstNewName+q.asked, allowedZone)
		}
		query := lab.Query(name, dns.TypeA)
		query.Id = uint16(q.asked)
		q.asked++
		packet, _ := query.Pack() // the name is valid
		sent[query.Id] = time.Now()
		_, _ = q.conn.Write(packet) // a failure counts as a loss
	}
	return sent
}

type quietReply struct {
	id      uint16
	arrived time.Time
}

// receive passes on the replies that hold an address.
func (q *quietSandbox) receive(replies chan<- quietReply) {
	defer close(replies)
	packet, control := make([]byte, dns.MinMsgSize), make([]byte, 64)
	for {
		n, _, _, _, err := q.conn.ReadMsgUDP(packet, control)
		if err != nil {
			return
		}
		var reply dns.Msg
		var arrived unix.Timespec
		if _, err := binary.Decode(control[unix.CmsgLen(0):], binary.NativeEndian, &arrived); err == nil && reply.Unpack(packet[:n]) == nil && len(reply.Answer) > 0 {
			replies <- quietReply{reply.Id, time.Unix(arrived.Unix())}
		}
	}
}
