package main

import (
	"fmt"
	"time"

	"fastlet-egress/verify/lab"
)

const (
	shortPort  = 9443 // answers the first bytes with one, and closes
	streamPort = 9444 // answers them with bytes until the client closes

	originName = "origin1." + allowedZone
	origin     = "198.18.0.1" // what the upstream says of that name
)

// forwardingPod has the flow log on, and a sandbox that holds a lease for the origin.
func forwardingPod(t lab.T, p plan) *load {
	l := newPod(t, p)
	l.moreRules = lab.Rules{"flow.log": "true"}
	l.start()
	box := l.crowd(p.subjects)[0]
	box.Resolves(originName, origin)
	return l.newLoad(box)
}

// forwardedByEgress counts the daemon's CPU time between the samples too, as it reads the flows later.
func forwardedByEgress(t lab.T, p plan) sampler {
	ld := forwardingPod(t, p)
	before := ld.cpuTime(ld.Egress.PID())
	return func() sample {
		ld.box.Resolves(originName, origin)
		s, connections := ld.forwarded()
		used := ld.cpuTime(ld.Egress.PID()) - before
		before += used
		s[cpuEach] = microseconds(used) / connections
		return s
	}
}

// forwardedUncounted has the same table, but conntrack counts nothing and no daemon reads it.
func forwardedUncounted(t lab.T, p plan) sampler {
	ld := forwardingPod(t, p)
	ld.Egress.Stop()
	ld.Pod.Sysctl("net/netfilter/nf_conntrack_acct", "0")
	return ld.forwardedSample
}

// forwardedFreely keeps the Fastlet's masquerade rule, and with it conntrack.
func forwardedFreely(t lab.T, p plan) sampler {
	l := newPod(t, p)
	return l.newLoad(l.crowd(p.subjects)[0]).forwardedSample
}

func (ld *load) forwardedSample() sample {
	s, _ := ld.forwarded()
	return s
}

func (ld *load) forwarded() (s sample, connections float64) {
	connections, took := ld.connect()
	return sample{rate: connections / took.Seconds(), throughput: ld.gigabitsPerSecond(0)}, connections
}

// A relay judges a sandbox's connections by their SNI, and passes them on. It returns its process ID.
type relay func(*pod) (pid int)

// The sandbox never looks the name up, so with no lease each connection is judged
// and dialled by its SNI, as it is on port 443.
func egressRelays(l *pod) int {
	l.start(lab.Settings{"MODE": "dns+nft+proxy"})
	return l.Egress.PID()
}

// The server 0.0.0.0 is the connection's original destination.
const haproxyConfig = `global
	maxconn 400
defaults
	mode tcp
	option splice-request
	option splice-response
	timeout connect 10s
	timeout client 1m
	timeout server 1m
listen egress
	bind :%s
	tcp-request inspect-delay 5s
	tcp-request content accept if { req.ssl_sni -i -m end .%s }
	tcp-request content reject
	server original 0.0.0.0
`

func haproxyRelays(l *pod) int {
	return l.referenceProxy("haproxy", "-db", "-f", l.write("haproxy.cfg", fmt.Sprintf(haproxyConfig, proxyPort, allowedZone)))
}

func (r relay) start(t lab.T, p plan, roundTrip time.Duration) (ld *load, pid int) {
	l := newPod(t, p)
	pid = r(l)
	l.distanceOrigins(roundTrip)
	return l.newLoad(l.crowd(1)[0]), pid
}

func (r relay) connections(t lab.T, p plan) sampler {
	ld, pid := r.start(t, p, 0)
	return func() sample {
		before := ld.cpuTime(pid)
		connections, took := ld.connect()
		return sample{rate: connections / took.Seconds(), cpuEach: microseconds(ld.cpuTime(pid)-before) / connections}
	}
}

// download leaves out the round trips in which TCP's window opens.
func (r relay) download(roundTrip time.Duration) method {
	const slowStart = 20
	return func(t lab.T, p plan) sampler {
		ld, _ := r.start(t, p, roundTrip)
		return func() sample { return sample{throughput: ld.gigabitsPerSecond(slowStart * roundTrip)} }
	}
}
