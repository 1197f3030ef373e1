package main

import (
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/miekg/dns"

	"fastlet-egress/verify/lab"
)

// lookupKind is what dnsperf asks for.
type lookupKind struct {
	zone  string
	fresh bool   // no name is asked for twice
	reply string // what all replies must be
}

var (
	cachedNames = lookupKind{zone: allowedZone, reply: "NOERROR"}
	newNames    = lookupKind{zone: allowedZone, fresh: true, reply: "NOERROR"}
	deniedNames = lookupKind{zone: "denied.test", reply: "NXDOMAIN"}
)

const (
	repeatedNames = 100
	mostNewNames  = 100_000 // a second; far more than anybody answers
)

func (k lookupKind) fromEgress(t lab.T, p plan) sampler {
	l := startPod(t, p)
	return k.sampler(l, l.crowd(1)[0], l.Egress.PID())
}

// dnsmasqRules give dnsmasq a timed set that gates forwarding, as our leases do.
const dnsmasqRules = `table inet reference {
	set leases { type ipv4_addr; flags timeout; timeout 360s; }
	chain forward { type filter hook forward priority 0; policy drop; ct state established accept; ip daddr @leases accept; }
}
`

// fromDnsmasq puts it in the daemon's place, behind the table that the daemon
// leaves, so that packets take the same path to both.
func (k lookupKind) fromDnsmasq(t lab.T, p plan) sampler {
	l := startPod(t, p)
	box := l.next().Activate(lab.DefaultAllow())
	l.Egress.Stop()
	l.Nft("-f", l.write("reference.nft", dnsmasqRules))
	pid := l.background(l.Pod, "dnsmasq", "--no-daemon", "--conf-file=/dev/null", "--no-hosts", "--no-resolv", "--port=15353",
		"--cache-size=10000", "--dns-forward-max=1000", "--address=/#/",
		"--server=/"+allowedZone+"/"+upstream, "--nftset=/"+allowedZone+"/4#inet#reference#leases")
	l.Eventually("dnsmasq answers", func() bool {
		_, err := box.Exchange("udp", l.Gateway(), lab.Query("denied.test", dns.TypeA), lab.Silence)
		return err == nil
	})
	return k.sampler(l, box, pid)
}

func (k lookupKind) sampler(l *pod, box *lab.Sandbox, server int) sampler {
	names := k.names(l)
	return func() sample {
		file, before := names(), l.cpuTime(server)
		report := box.MustRun("dnsperf", "-s", l.Gateway(), "-d", file, "-l", seconds(l.duration), "-q", "100", "-b", "1024")
		used, answered := l.cpuTime(server)-before, l.numberAfter(report, "Queries completed:")
		if l.numberAfter(report, "Queries lost:") > 0 || !strings.Contains(report, fmt.Sprintf("%s %.0f ", k.reply, answered)) {
			l.t.Fatalf("want %s for every query:\n%s", k.reply, report)
		}
		// An answer counts only if it opens its address.
		box.Passes(box.Lookup(fmt.Sprintf("check%.0f.%s", answered, allowedZone)).Addresses()[0], 443)
		return sample{rate: l.numberAfter(report, "Queries per second:"), cpuEach: float64(used.Microseconds()) / answered}
	}
}

// names returns what writes dnsperf's input for the next run.
func (k lookupKind) names(l *pod) (next func() (file string)) {
	first, count := 0, repeatedNames
	if k.fresh {
		count += int(mostNewNames * l.duration.Seconds())
	}
	return func() string {
		var lines strings.Builder
		for n := range count {
			fmt.Fprintf(&lines, "n%d.%s A\n", first+n, k.zone)
		}
		if k.fresh {
			first += count
		}
		return l.write("names", lines.String())
	}
}

func seconds(d time.Duration) string { return strconv.FormatFloat(d.Seconds(), 'f', -1, 64) }
