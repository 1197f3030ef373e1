package main

import (
	"encoding/json"
	"fmt"
	"math"
	"net/netip"
	"strconv"

	"fastlet-egress/verify/lab"
)

const (
	iperfPort  = 5201
	shortPort  = 9443 // answers the first bytes with one, and closes
	streamPort = 9444 // answers them with bytes until the client closes

	originName = "origin1." + allowedZone
	origin     = "198.18.0.1" // what the upstream says of that name
)

func forwardedByEgress(t lab.T, p plan) sampler {
	l := startPod(t, p)
	box := l.crowd(p.subjects)[0]
	measure := l.forwarded(box)
	return func() sample {
		box.Resolves(originName, origin)
		return measure()
	}
}

// forwardedFreely keeps the Fastlet's masquerade rule, and with it conntrack.
func forwardedFreely(t lab.T, p plan) sampler {
	l := newPod(t, p)
	return l.forwarded(l.crowd(p.subjects)[0])
}

func (l *pod) forwarded(box *lab.Sandbox) sampler {
	l.background(l.World.Host, "iperf3", "--server", "--port", strconv.Itoa(iperfPort))
	load := l.newLoad(box)
	return func() sample {
		var result lab.Result
		l.Eventually("iperf3 runs", func() bool {
			length := []string{"--time", strconv.Itoa(int(math.Ceil(l.duration.Seconds())))}
			result = box.Run("iperf3", append(length, "--client", origin, "--port", strconv.Itoa(iperfPort), "--reverse", "--json")...)
			return result.Status == 0 && received(result.Stdout) > 0
		})
		return sample{throughput: received(result.Stdout) / 1e9, rate: load.connectionsPerSecond(netip.MustParseAddr(origin))}
	}
}

// received is in bits a second, and zero for a run that failed.
func received(report string) float64 {
	var parsed struct {
		End struct {
			Received struct {
				Bits float64 `json:"bits_per_second"`
			} `json:"sum_received"`
		} `json:"end"`
	}
	if json.Unmarshal([]byte(report), &parsed) != nil {
		return 0
	}
	return parsed.End.Received.Bits
}

// The sandbox never looks the name up, so with no lease each connection is judged
// and dialled by its SNI, as it is on port 443.
func relayedByEgress(t lab.T, p plan) sampler {
	l := startPod(t, p, lab.Settings{"MODE": "dns+nft+proxy"})
	return l.relayed(l.crowd(1)[0])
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
	bind :15354
	tcp-request inspect-delay 5s
	tcp-request content accept if { req.ssl_sni -i -m end .%s }
	tcp-request content reject
	server original 0.0.0.0
`

func relayedByHAProxy(t lab.T, p plan) sampler {
	l := startPod(t, p, lab.Settings{"MODE": "dns+nft+proxy"})
	box := l.crowd(1)[0]
	l.replaceProxy("haproxy", "-db", "-f", l.write("haproxy.cfg", fmt.Sprintf(haproxyConfig, allowedZone)))
	return l.relayed(box)
}

func (l *pod) relayed(box *lab.Sandbox) sampler {
	load, to := l.newLoad(box), netip.MustParseAddr(origin)
	return func() sample {
		return sample{throughput: load.bitsPerSecond(to) / 1e9, rate: load.connectionsPerSecond(to)}
	}
}
