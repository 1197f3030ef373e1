package lab

import (
	"fmt"
	"net/netip"
	"strings"
	"sync"

	"github.com/miekg/dns"
)

// Zone is what resolvers know. They follow its CNAMEs and match its wildcards,
// and any other name is NXDOMAIN. It may be changed at any time. A malformed
// address or record is a mistake in the test, and panics.
type Zone struct {
	mu      sync.RWMutex
	records map[string][]dns.RR
}

// Add gives a name these addresses, with a TTL of 60 s, in place of what it had.
func (z *Zone) Add(name string, addresses ...string) { z.AddTTL(name, 60, addresses...) }

// AddTTL is Add with a TTL in seconds.
func (z *Zone) AddTTL(name string, ttl int, addresses ...string) {
	lines := make([]string, len(addresses))
	for i, address := range addresses {
		kind := "AAAA"
		if netip.MustParseAddr(address).Is4() {
			kind = "A"
		}
		lines[i] = fmt.Sprintf("%s %d %s %s", dns.Fqdn(name), ttl, kind, address)
	}
	z.Set(name, lines...)
}

// Alias makes a name a CNAME, with a TTL of 60 s.
func (z *Zone) Alias(name, target string) {
	z.Set(name, fmt.Sprintf("%s 60 CNAME %s", dns.Fqdn(name), dns.Fqdn(target)))
}

// Set gives a name records as in a zone file, such as "a.test. 30 TXT hello".
// Those with another owner are served with it too, as a dishonest server would.
func (z *Zone) Set(name string, lines ...string) {
	records := make([]dns.RR, len(lines))
	for i, line := range lines {
		var err error
		if records[i], err = dns.NewRR(line); err != nil {
			panic(fmt.Sprintf("lab: record %q: %v", line, err))
		}
	}
	z.mu.Lock()
	defer z.mu.Unlock()
	if z.records == nil {
		z.records = map[string][]dns.RR{}
	}
	z.records[dns.CanonicalName(name)] = records
}

// Delete makes a name NXDOMAIN again.
func (z *Zone) Delete(name string) {
	z.mu.Lock()
	defer z.mu.Unlock()
	delete(z.records, dns.CanonicalName(name))
}

// Answer replies to a query with one question as a recursive resolver would.
func (z *Zone) Answer(query *dns.Msg) *dns.Msg {
	const longestChain = 32
	z.mu.RLock()
	defer z.mu.RUnlock()
	reply := new(dns.Msg).SetReply(query)
	reply.RecursionAvailable = true
	kind, name := query.Question[0].Qtype, query.Question[0].Name
	for hop := 0; name != "" && hop < longestChain; hop++ {
		owner := dns.CanonicalName(name)
		records, found := z.find(owner)
		if !found && owner != "." {
			reply.Rcode = dns.RcodeNameError
		}
		name = ""
		for _, record := range records {
			alias, isAlias := record.(*dns.CNAME)
			if !isAlias && kind != dns.TypeANY && kind != record.Header().Rrtype {
				continue
			}
			record = dns.Copy(record)
			if header := record.Header(); strings.HasPrefix(header.Name, "*.") {
				header.Name = owner
			}
			reply.Answer = append(reply.Answer, record)
			if isAlias && kind != dns.TypeCNAME && dns.CanonicalName(record.Header().Name) == owner {
				name = alias.Target
			}
		}
	}
	if len(reply.Answer) == 0 || reply.Rcode != dns.RcodeSuccess {
		// A negative TTL of 0 lets a test add the name later.
		reply.Ns = []dns.RR{&dns.SOA{Hdr: dns.RR_Header{Name: ".", Rrtype: dns.TypeSOA, Class: dns.ClassINET}, Ns: "lab.", Mbox: "lab."}}
	}
	return reply
}

func (z *Zone) find(name string) ([]dns.RR, bool) {
	records, found := z.records[name]
	for rest := name; !found && rest != ""; {
		_, rest, _ = strings.Cut(rest, ".")
		records, found = z.records["*."+rest]
	}
	return records, found
}
