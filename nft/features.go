package nft

import (
	"maps"
	"slices"
)

// Feature is an optional part of the kernel. The ruleset has a fallback for each.
type Feature string

// The features, by their names in settings and metrics.
const (
	FeatureARP       Feature = "arp"
	FeatureBridge    Feature = "bridge"
	FeatureConnlimit Feature = "connlimit"
	FeatureCounter   Feature = "counter"
	FeatureFIB       Feature = "fib"
	FeatureLimit     Feature = "limit"
	FeatureLog       Feature = "log"
	FeatureMangle    Feature = "mangle"
	FeatureNumgen    Feature = "numgen"
	FeatureObjref    Feature = "objref"
	FeatureReject    Feature = "reject"
	FeatureSocket    Feature = "socket"
	FeatureZones     Feature = "zones"
)

// featureInfo tells an operator where a feature comes from, and what it is for.
type featureInfo struct {
	needs     string           // kernel modules and configuration options
	dependsOn Feature          // empty if it needs no other feature
	loss      map[Scope]string // has no entry for a scope that does not use the feature
}

func inEveryScope(loss string) map[Scope]string {
	return map[Scope]string{ScopePod: loss, ScopeNode: loss, ScopeSidecar: loss}
}

func withSlots(loss string) map[Scope]string {
	return map[Scope]string{ScopePod: loss, ScopeNode: loss}
}

var features = map[Feature]featureInfo{
	FeatureARP: {
		needs: "CONFIG_NF_TABLES_ARP",
		loss:  withSlots("a sandbox whose ARP the bridge table does not see can fill the node's neighbour table"),
	},
	FeatureBridge: {
		needs: "CONFIG_NF_TABLES_BRIDGE",
		loss:  withSlots("bridge port flags keep sandboxes apart instead; without CONFIG_BRIDGE_VLAN_FILTERING too, a slot that is made while egress is down can pose as a sibling until egress is back"),
	},
	FeatureConnlimit: {
		needs: "nft_connlimit, CONFIG_NFT_CONNLIMIT",
		loss:  withSlots("MAX_FLOWS limits the rate of a sandbox's new flows, not how many stay open"),
	},
	FeatureCounter: {
		needs: "nft_counter, CONFIG_NFT_COUNTER",
		loss:  inEveryScope("dropped packets are not counted"),
	},
	FeatureFIB: {
		needs: "nft_fib_inet, CONFIG_NFT_FIB_INET",
		loss:  inEveryScope("sets of addresses stand in for routing lookups, and follow a change of address only while egress runs"),
	},
	FeatureLimit: {
		needs: "nft_limit, CONFIG_NFT_LIMIT",
		loss:  withSlots("a sandbox's IP fragments, MAC addresses and ARP requests have no quota"),
	},
	FeatureLog: {
		needs: "nft_log and nfnetlink_log, CONFIG_NFT_LOG and CONFIG_NETFILTER_NETLINK_LOG", dependsOn: FeatureLimit,
		loss: inEveryScope("dropped packets do not show as events"),
	},
	FeatureMangle: {
		needs: "nf_tables outside a user namespace",
		loss:  inEveryScope("under deny.action=reject, a translated TCP connection from a bridge gets an ICMP error instead of a reset"),
	},
	FeatureNumgen: {
		needs: "nft_numgen, CONFIG_NFT_NUMGEN",
		loss:  withSlots("a new flow costs more CPU time when its sandbox has thousands open"),
	},
	FeatureObjref: {
		needs: "nft_objref, CONFIG_NFT_OBJREF", dependsOn: FeatureCounter,
		loss: inEveryScope("the drop counters are in the rules, so \"nft list counters\" does not show them"),
	},
	FeatureReject: {
		needs: "nft_reject_inet, CONFIG_NFT_REJECT_INET", dependsOn: FeatureLimit,
		loss: inEveryScope("packets are dropped silently even under deny.action=reject"),
	},
	FeatureSocket: {
		needs: "nft_socket, CONFIG_NFT_SOCKET",
		loss:  map[Scope]string{ScopeSidecar: "a nested container's query to the pod's own address is answered only if the pod runs a name server"},
	},
	FeatureZones: {
		needs: "CONFIG_NF_CONNTRACK_ZONES",
		loss: map[Scope]string{
			ScopePod:     "a bind to a slot that was freed just now waits for a pass over conntrack",
			ScopeNode:    "queries that NodeLocal DNSCache exempts from conntrack are dropped, not answered, and a bind to a slot that was freed just now waits for a pass over conntrack",
			ScopeSidecar: "a query or connection fails if it reuses a source port that the other of sidecar and workload has just used",
		},
	},
}

// Features lists every optional feature, in alphabetical order.
func Features() []Feature { return slices.Sorted(maps.Keys(features)) }

// Needs names the kernel modules and configuration options behind the feature.
func (f Feature) Needs() string { return features[f].needs }

// Loss says what is lost without the feature. It is empty if the scope does not use the feature.
func (f Feature) Loss(scope Scope) string { return features[f].loss[scope] }

// Has reports whether the ruleset may use a feature.
func (c Config) Has(f Feature) bool {
	parent := features[f].dependsOn
	return !slices.Contains(c.Without, f) && (parent == "" || c.Has(parent))
}
