package resolver

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/miekg/dns"

	"fastlet-egress/internal/policy"
)

// maxChain is the most CNAMEs in one answer. A longer chain fails the lookup:
// to cut it short would hide its later names from policy.
const maxChain = 16

var (
	errChainLoop   = errors.New("the CNAME chain loops")
	errChainLength = fmt.Errorf("the CNAME chain has more than %d links", maxChain)
)

// chain is the asked name and the names that it leads to, in order.
type chain []link

type link struct {
	name  policy.Name
	cname *dns.CNAME // leads to the next link; nil in the last
}

func followChain(name policy.Name, records []dns.RR) (chain, error) {
	cnames := map[policy.Name]*dns.CNAME{}
	for _, rr := range slices.Backward(records) { // if a name has several CNAMEs, the first counts
		if cname, ok := rr.(*dns.CNAME); ok && usable(rr) && cname.Target != "" {
			cnames[policy.NameFromDNS(cname.Hdr.Name)] = cname
		}
	}
	var c chain
	for len(c) <= maxChain {
		if c.index(name) >= 0 {
			return nil, errChainLoop
		}
		cname := cnames[name]
		c = append(c, link{name, cname})
		if cname == nil {
			return c, nil
		}
		name = policy.NameFromDNS(cname.Target)
	}
	return nil, errChainLength
}

func (c chain) index(name policy.Name) int {
	return slices.IndexFunc(c, func(l link) bool { return l.name == name })
}

// relevant returns the answer records that belong to the chain, in its order,
// which the C library depends on.
func (c chain) relevant(qtype uint16, reply *dns.Msg) []dns.RR {
	// Two groups a link: the DNAMEs above its name, then its own records.
	groups := make([][]dns.RR, 2*len(c))
	seen := map[netip.Addr]bool{}
	for _, rr := range reply.Answer {
		if !usable(rr) {
			continue
		}
		header := rr.Header()
		owner := policy.NameFromDNS(header.Name)
		if coveredType(rr) == dns.TypeDNAME {
			if i := slices.IndexFunc(c, func(l link) bool { return l.name.Below(owner) }); i >= 0 {
				groups[2*i] = append(groups[2*i], rr)
				continue
			}
		}
		i := c.index(owner)
		if i < 0 {
			continue
		}
		switch header.Rrtype {
		case dns.TypeCNAME:
			if rr != dns.RR(c[i].cname) {
				continue
			}
		case dns.TypeA, dns.TypeAAAA:
			addr, ok := addressOf(rr)
			if !ok || header.Rrtype != qtype || reply.Rcode != dns.RcodeSuccess || seen[addr] {
				continue
			}
			seen[addr] = true
		}
		if i == 0 {
			// Packed as a pointer to the question, it takes on the client's spelling.
			header.Name = owner.FQDN()
		}
		groups[2*i+1] = append(groups[2*i+1], rr)
	}
	return slices.Concat(groups...)
}

// authority keeps what a client needs of the authority section: the SOA that
// gives a negative answer its TTL, and DNSSEC's proofs of absence.
func authority(records []dns.RR, negative bool) (kept []dns.RR) {
	for _, rr := range records {
		about := coveredType(rr)
		if usable(rr) && (about == dns.TypeSOA && negative || about == dns.TypeNSEC || about == dns.TypeNSEC3) {
			if soa, ok := rr.(*dns.SOA); ok {
				soa.Hdr.Ttl = min(soa.Hdr.Ttl, soa.Minttl)
			}
			kept = append(kept, rr)
		}
	}
	return kept
}

// usable is false for other classes and for records that only describe a message.
func usable(rr dns.RR) bool {
	header := rr.Header()
	return header.Class == dns.ClassINET && header.Rrtype != dns.TypeOPT && header.Rrtype != dns.TypeTSIG
}

// coveredType is a record's type or, for a signature, the type that it signs.
func coveredType(rr dns.RR) uint16 {
	if sig, ok := rr.(*dns.RRSIG); ok {
		return sig.TypeCovered
	}
	return rr.Header().Rrtype
}

func isSOA(rr dns.RR) bool { return rr.Header().Rrtype == dns.TypeSOA }

func addressOf(rr dns.RR) (addr netip.Addr, ok bool) {
	switch rr := rr.(type) {
	case *dns.A:
		addr, ok = netip.AddrFromSlice(rr.A)
	case *dns.AAAA:
		addr, ok = netip.AddrFromSlice(rr.AAAA)
	}
	return addr.Unmap(), ok
}

// removeParams takes parameters out of HTTPS and SVCB records, and reports
// whether there were any.
func removeParams(records []dns.RR, keys ...dns.SVCBKey) (removed bool) {
	unwanted := func(key dns.SVCBKey) bool { return slices.Contains(keys, key) }
	for _, rr := range records {
		var service *dns.SVCB
		switch rr := rr.(type) {
		case *dns.SVCB:
			service = rr
		case *dns.HTTPS:
			service = &rr.SVCB
		default:
			continue
		}
		before := len(service.Value)
		service.Value = slices.DeleteFunc(service.Value, func(param dns.SVCBKeyValue) bool {
			// Clients reject a record whose mandatory list is empty or names an
			// absent key (RFC 9460, section 8).
			if mandatory, ok := param.(*dns.SVCBMandatory); ok {
				mandatory.Code = slices.DeleteFunc(mandatory.Code, unwanted)
				return len(mandatory.Code) == 0
			}
			return unwanted(param.Key())
		})
		removed = removed || len(service.Value) < before
	}
	return removed
}
