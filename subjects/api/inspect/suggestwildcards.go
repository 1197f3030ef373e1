package inspect

import (
	"slices"
	"strings"

	"fastlet-egress/internal/policy"
)

// wildcardsFor returns the pattern for each of some names: a wildcard if the name lies
// below a domain that is the parent of two or more of them, and otherwise the name itself.
func wildcardsFor(names []policy.Name, pod *policy.Pod) func(policy.Name) policy.Pattern {
	children := map[policy.Name]int{}
	for _, name := range names {
		if !strings.HasPrefix(string(name), "_") { // a service's record is no host
			children[parentOf(name)]++
		}
	}
	return func(name policy.Name) policy.Pattern {
		widest := policy.Pattern{Name: name}
		for parent := parentOf(name); parent != ""; parent = parentOf(parent) {
			if children[parent] >= 2 && !parent.HasStrangersBelow() && !touchesSearchList(parent, pod) {
				widest = policy.Pattern{Name: parent, Wildcard: true}
			}
		}
		return widest
	}
}

func parentOf(name policy.Name) policy.Name {
	_, parent, _ := strings.Cut(string(name), ".")
	return policy.Name(parent)
}

// touchesSearchList keeps wildcards off the cluster's own names. Such a wildcard would allow other
// teams' services, and every denied name too once a client has put a search domain after it.
func touchesSearchList(domain policy.Name, pod *policy.Pod) bool {
	return slices.ContainsFunc(pod.SearchDomains, func(search policy.Name) bool {
		return domain == search || domain.Below(search) || search.Below(domain)
	})
}
