package resolver

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"math"
	"net/netip"
	"slices"
	"strings"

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
	// Converting a name is slow, and thousands of records in a row may have the same one.
	var spelled, canonical string
	var owner policy.Name
	for _, rr := range reply.Answer {
		if !usable(rr) {
			continue
		}
		header := rr.Header()
		if header.Name != spelled {
			spelled, owner = header.Name, policy.NameFromDNS(header.Name)
			canonical = owner.FQDN()
		}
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
			_, ok := addressOf(rr)
			if !ok || header.Rrtype != qtype || reply.Rcode != dns.RcodeSuccess {
				continue
			}
		}
		if i == 0 {
			// Packed as a pointer to the question, it takes on the client's spelling.
			header.Name = canonical
		}
		groups[2*i+1] = append(groups[2*i+1], rr)
	}
	return slices.Concat(groups...)
}

// mergeRRsets drops repeated records, and gives all records of one name and type
// the lowest TTL among them (RFC 2181, sections 5 and 5.2).
func mergeRRsets(records []dns.RR) []dns.RR {
	if len(records) < 2 {
		return records
	}
	type rrset struct {
		owner           string
		rrtype, covered uint16
	}
	var owner, lowerOwner string // most records have the owner of the one before, which can be a kilobyte long
	setOf := func(rr dns.RR) rrset {
		if rr.Header().Name != owner {
			owner, lowerOwner = rr.Header().Name, strings.ToLower(rr.Header().Name)
		}
		return rrset{lowerOwner, rr.Header().Rrtype, coveredType(rr)}
	}
	lowest := map[rrset]uint32{}
	for _, rr := range records {
		set := setOf(rr)
		if ttl, known := lowest[set]; !known || ttlOf(rr) < ttl {
			lowest[set] = ttlOf(rr)
		}
	}
	type record struct {
		rrset
		digest [sha256.Size]byte // of all but the owner, which is slow to pack
	}
	seen := map[record]bool{}
	var packed []byte
	return slices.DeleteFunc(records, func(rr dns.RR) bool {
		set, header := setOf(rr), rr.Header()
		header.Ttl, header.Name = lowest[set], "."
		packed = slices.Grow(packed[:0], dns.Len(rr)+1)
		end, err := dns.PackRR(rr, packed[:cap(packed)], 0, nil, false)
		header.Name = owner
		if err != nil {
			return false // Answer.pack reports it
		}
		this := record{set, sha256.Sum256(packed[:end])}
		repeated := seen[this]
		seen[this] = true
		return repeated
	})
}

// ttlOf reads a TTL whose top bit is set as zero (RFC 2181, section 8).
func ttlOf(rr dns.RR) uint32 {
	if ttl := rr.Header().Ttl; ttl <= math.MaxInt32 {
		return ttl
	}
	return 0
}

// isReferral reports whether a reply only names other servers to ask. Passed on without
// those, it would say that the name has no such records (RFC 2308, section 2.2).
func isReferral(reply *dns.Msg) bool {
	hasNS := slices.ContainsFunc(reply.Ns, func(rr dns.RR) bool { return rr.Header().Rrtype == dns.TypeNS })
	return reply.Rcode == dns.RcodeSuccess && len(reply.Answer) == 0 && hasNS && !slices.ContainsFunc(reply.Ns, isSOA)
}

// authority keeps what a client needs of the authority section: the SOA that
// gives a negative answer its TTL, and DNSSEC's proofs of absence.
func authority(records []dns.RR, negative bool) (kept []dns.RR) {
	for _, rr := range records {
		about := coveredType(rr)
		if usable(rr) && (about == dns.TypeSOA && negative || about == dns.TypeNSEC || about == dns.TypeNSEC3) {
			if soa, ok := rr.(*dns.SOA); ok {
				soa.Hdr.Ttl = min(ttlOf(soa), soa.Minttl)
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
