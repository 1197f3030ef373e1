package nft

import (
	"slices"
	"time"

	"github.com/google/nftables"

	"fastlet-egress/internal/policy"
)

// TableName is the name of both our tables. It is OpenSandbox's, for its scripts.
const TableName = "opensandbox-fast-sandbox"

// The chains that others name.
const (
	chainDispatch = "dispatch"
	chainAdmit    = "admit"
)

// maxMeterKeys bounds the sets that the kernel fills by itself, one key a source.
const maxMeterKeys = 65535

// layout is the fixed part of the ruleset: the tables and the sets that all
// subjects share. The kernel finds a set by walking a list, so a subject gets as
// few of its own as possible.
type layout struct {
	Config
	inet, bridge *nftables.Table
	families     []*family // that subjects can use

	sets []*set // all of those below, in the order they are made

	admitted  *set // address and generation of each active subject
	active    *set
	gateways  *set
	proxied   *set
	subjects  *set // address to chain
	revisions *set // no rule uses it; its comments tell the next process what is installed
	leases    map[leaseSetKey]*set

	slotNets           *set
	doh                map[*family]*set
	flows, dnsFlows    *set
	samples            *set
	routed, bridged    ownership
	macs, macOwners    *set
	bridgePortsInScope *set
}

type leaseSetKey struct {
	kind   policy.OpeningKind
	family *family
}

var leaseSetNames = [...]string{
	policy.OpenAlways: "leases_always",
	policy.OpenAll:    "leases",
	policy.OpenPort:   "leases_by_port",
	policy.Block:      "blocked",
	policy.Reprieve:   "reprieved",
}

// ownership is which port owns which address. Each table needs its own copy.
type ownership struct{ addresses, ports, owners *set }

func newLayout(cfg Config) *layout {
	l := &layout{
		Config:   cfg,
		inet:     &nftables.Table{Family: nftables.TableFamilyINet, Name: TableName},
		bridge:   &nftables.Table{Family: nftables.TableFamilyBridge, Name: TableName},
		families: []*family{ipv4}, // slots have no IPv6
		leases:   map[leaseSetKey]*set{},
		doh:      map[*family]*set{},
	}
	l.declareVerdictSets()
	l.declareSlotSets()
	return l
}

func (l *layout) declare(s *set, comment string) *set {
	s.Comment = comment
	l.sets = append(l.sets, s)
	return s
}

func (l *layout) declareVerdictSets() {
	for _, f := range l.families {
		for kind, name := range leaseSetNames {
			key := []field{flowSource, f.destination}
			if policy.OpeningKind(kind) == policy.OpenPort {
				key = append(key, flowPort)
			}
			s := l.declare(newSet(l.inet, name+f.suffix, key...), "")
			s.HasTimeout = true
			l.leases[leaseSetKey{policy.OpeningKind(kind), f}] = s
		}
		if l.BlockDoH && l.DoHServers.Len() > 0 {
			l.doh[f] = l.declare(newRangeSet(l.inet, "doh_block"+f.suffix, f.destination), "")
		}
	}
	l.admitted = l.declare(newSet(l.inet, "admitted", flowSource, flowGeneration), "each active subject and its current generation")
	l.revisions = l.declare(newSet(l.inet, "revisions", flowSource), "what is installed, for the next process to adopt")
}

func (l *layout) declareSlotSets() {
	l.active = l.declare(newSet(l.inet, "active", flowSource), "")
	l.gateways = l.declare(newSet(l.inet, "gateways", packetSource, packetDestination), "")
	l.proxied = l.declare(newSet(l.inet, "proxied", packetSource), "subjects whose TCP goes through the proxy")
	l.subjects = l.declare(newSet(l.inet, "subjects", flowSource), "")
	l.subjects.IsMap, l.subjects.DataType = true, nftables.TypeVerdict
	l.slotNets = l.declare(newRangeSet(l.inet, "slot_nets", packetSource), "")

	meter := func(name string, key field) *set {
		s := l.declare(newSet(l.inet, name, key), "")
		s.Dynamic, s.Size = true, maxMeterKeys
		return s
	}
	l.flows, l.dnsFlows, l.samples = meter("flows", flowSource), meter("dns_flows", flowSource), meter("drop_samples", flowSource)
	l.samples.HasTimeout, l.samples.Timeout = true, max(time.Minute, l.SampleRate.Period)

	ownershipIn := func(table *nftables.Table) ownership {
		return ownership{
			addresses: l.declare(newSet(table, "bound_addresses", packetSource), ""),
			ports:     l.declare(newSet(table, "bound_ports", inInterface), ""),
			owners:    l.declare(newSet(table, "owners", inInterface, packetSource), "which port owns which address"),
		}
	}
	l.routed, l.bridged = ownershipIn(l.inet), ownershipIn(l.bridge)
	l.macs = l.declare(newSet(l.bridge, "bound_macs", frameSource), "")
	l.macOwners = l.declare(newSet(l.bridge, "mac_owners", inInterface, frameSource), "")
	l.bridgePortsInScope = l.declare(newSet(l.bridge, "slot_ports", inInterface), "")
}

func (l *layout) tables() []*nftables.Table { return []*nftables.Table{l.inet, l.bridge} }

// fixedChain is a chain that exists whoever the subjects are.
type fixedChain struct {
	*nftables.Chain
	fill func(chainWriter)
}

func regularChain(table *nftables.Table, name string, fill func(chainWriter)) fixedChain {
	return fixedChain{&nftables.Chain{Table: table, Name: name}, fill}
}

func baseChain(table *nftables.Table, name string, hook *nftables.ChainHook, priority nftables.ChainPriority, fill func(chainWriter)) fixedChain {
	return fixedChain{&nftables.Chain{
		Table: table, Name: name, Type: nftables.ChainTypeFilter, Hooknum: hook, Priority: &priority, Policy: new(nftables.ChainPolicyAccept),
	}, fill}
}

// fixedChains lists all of them but dispatch, whose rules follow the overlay.
func (l *layout) fixedChains() []fixedChain {
	return slices.Concat(l.slotChains(), l.bridgeChains(), l.dropChains())
}
