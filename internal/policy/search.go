package policy

// SearchList returns the names that a client with the pod's resolv.conf may try for a
// short name, beside the name itself, in the order of the search domains.
func (p *Pod) SearchList(short Name) []Name {
	names := make([]Name, len(p.SearchDomains))
	for i, domain := range p.SearchDomains {
		names[i] = short + "." + domain
	}
	return names
}

// UnderSearchDomain reports whether a name lies under one of the pod's search domains.
func (p *Pod) UnderSearchDomain(name Name) bool {
	for _, domain := range p.SearchDomains {
		if name.Below(domain) {
			return true
		}
	}
	return false
}

// Incidental reports whether a denied lookup is one that clients make by themselves on the way
// to something else: a try along the search list, or a reverse lookup that the default denies.
// Such a lookup gets NXDOMAIN, but is not counted, alerted or shown as a denial.
func (e Evaluator) Incidental(name Name, verdict Verdict) bool {
	if verdict.Allowed || verdict.Reason == ReasonInactive {
		return false
	}
	return isReverseByDefault(name, verdict) || e.isSearchTry(name, verdict)
}

func isReverseByDefault(name Name, verdict Verdict) bool {
	return verdict.Reason == ReasonDefault && (name.Below("in-addr.arpa") || name.Below("ip6.arpa"))
}

// isSearchTry reports whether a denied name is a stem plus a search domain, and
// the stem is allowed alone or under another search domain.
func (e Evaluator) isSearchTry(name Name, verdict Verdict) bool {
	for _, domain := range e.Pod.SearchDomains {
		if !name.Below(domain) || e.singlesOut(verdict, domain) {
			continue
		}
		stem := name[:len(name)-len(domain)-1]
		if e.Lookup(stem).Allowed {
			return true
		}
		for _, other := range e.Pod.SearchDomains {
			if other != domain && e.Lookup(stem+"."+other).Allowed {
				return true
			}
		}
	}
	return false
}

// singlesOut reports whether a rule denied a name without denying its whole search domain.
// Under default allow every stem is allowed, so only this tells a denied service from a try.
func (e Evaluator) singlesOut(verdict Verdict, domain Name) bool {
	const unlisted = `\000.` // no rule can spell this label
	return verdict.Place != Place{} && e.Name(unlisted+domain).Place != verdict.Place
}
