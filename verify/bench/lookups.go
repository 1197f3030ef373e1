package main

import (
	"context"
	"fmt"
	"net"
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

func (k lookupKind) fromDnsmasq(t lab.T, p plan) sampler {
	l := newPod(t, p)
	box := l.next()
	l.redirect("udp dport 53", "15353")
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
		report := box.MustRun("dnsperf", "-s", l.Gateway(), "-d", file, "-l", seconds(l.duration), "-q", "100", "-b", "1024", "-t", seconds(lab.Patience))
		used, answered := l.cpuTime(server)-before, l.numberAfter(report, "Queries completed:")
		if l.numberAfter(report, "Queries lost:") > 0 || !strings.Contains(report, fmt.Sprintf("%s %.0f ", k.reply, answered)) {
			l.t.Fatalf("want %s for every query:\n%s", k.reply, report)
		}
		// An answer counts only if it opens its address.
		box.Passes(box.Lookup(fmt.Sprintf("check%.0f.%s", answered, allowedZone)).Addresses()[0], 443)
		return sample{rate: l.numberAfter(report, "Queries per second:"), cpuEach: microseconds(used) / answered}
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

// asker looks up names for one subject, one at a time.
type asker struct{ conn *dns.Conn }

func (l *pod) asker(box *lab.Sandbox) asker {
	dialer := &net.Dialer{LocalAddr: &net.UDPAddr{IP: net.ParseIP(box.IP)}}
	conn, err := box.DialWith(context.Background(), dialer, "udp", lab.HostPort(l.Gateway(), 53))
	l.must(err)
	l.t.Cleanup(func() { conn.Close() })
	return asker{&dns.Conn{Conn: conn}}
}

// ask fails unless the name gets an address.
func (a asker) ask(name string) error {
	reply, _, err := (&dns.Client{Timeout: lab.Patience}).ExchangeWithConn(lab.Query(name, dns.TypeA), a.conn)
	if err == nil && len(reply.Answer) == 0 {
		err = fmt.Errorf("%s got no address but %s", name, dns.RcodeToString[reply.Rcode])
	}
	return err
}

func seconds(d time.Duration) string { return strconv.FormatFloat(d.Seconds(), 'f', -1, 64) }
