package nft

import (
	"net/netip"
	"slices"

	"github.com/google/nftables"
	"golang.org/x/sys/unix"
)

// TableName is the name of our tables in a Fastlet pod. OpenSandbox's scripts look for it.
const TableName = "opensandbox-fast-sandbox"

// Chains that both profiles have.
const (
	chainDispatch = "dispatch"
	chainAdmit    = "admit"
)

// layout is the fixed part of the ruleset: the tables and the sets that all
// subjects share. The kernel finds a set by walking a list, so a subject gets as
// few of its own as possible.
type layout struct {
	Config
	profile     profile
	inet        *nftables.Table
	bridge, arp *nftables.Table // nil in a sidecar, and on a kernel without the family
	families    []*family       // the address families that subjects can use
	reasons     []DropReason
	canDestroy  bool // see msgDestroyElements; false until the first Rebuild

	// subjectKey is the part of a key that picks the subject. A sidecar needs none.
	subjectKey []field

	sets []*set // every shared set, the profile's included, in the order of creation

	admitted     *set // the generation of each active subject
	subjects     *set // a verdict map that jumps to the subject's chain
	revisions    *set // no rule uses it; each element's comment is a subject's fingerprint
	leases       map[leaseSetKey]*set
	doh          map[*family]*set
	redirects    map[*family]*set
	podAddresses rangeSets // nil if the kernel has fib
	chainedProxy rangeSets // nil if there is none
	flowCounts   []*set
	activeQuotas []flowQuota // those that count the flows of an active slot
	zones        *set        // a verdict map that jumps to the subject's zoneChain; nil in a sidecar, and without the feature
	refusals     refusalSets
	samples      *set // each subject's rate limit for drop samples; nil in a sidecar
}

// profile supplies the chains that lead traffic to dispatch. From there on, both
// profiles have the same rules.
type profile interface {
	chains() []fixedChain

	// These write the profile's rules in dispatch, around those of the operator.
	beforeOverlay(chainWriter)
	afterOverlay(chainWriter)

	// fromActiveSubject matches the packets that may be answered with a reset or an ICMP error.
	fromActiveSubject() clause

	// names chooses the name of a new subject's chain and the prefix of its sets.
	names(uid string, chainTaken map[string]bool) (chain, setPrefix string)

	// memberships returns a subject's elements in the profile's shared sets.
	memberships(s Subject, chain string) []element

	// place returns the set elements for a topology, and its interval sets with their whole content.
	place(Topology) ([]element, []filledSet)
}

func newLayout(cfg Config) *layout {
	l := &layout{
		Config:  cfg,
		inet:    &nftables.Table{Family: nftables.TableFamilyINet},
		reasons: slices.Clone(dropReasons),
		leases:  map[leaseSetKey]*set{},
		doh:     map[*family]*set{}, redirects: map[*family]*set{},
	}
	if cfg.Scope == ScopeSidecar {
		l.profile = newSidecar(l)
	} else {
		l.profile = newSlots(l)
	}
	return l
}

func (l *layout) declare(s *set, comment string) *set {
	s.Comment = comment
	l.sets = append(l.sets, s)
	return s
}

// declareVerdictSets declares the sets that both profiles need. chainKey is the
// field by which dispatch finds a subject's chain.
func (l *layout) declareVerdictSets(chainKey field) {
	for _, f := range l.families {
		l.declareLeaseSets(f)
		l.redirects[f] = l.declareRedirects(f)
		if l.BlockDoH && l.DoHServers.Len() > 0 {
			l.doh[f] = l.declare(newRangeSet(l.inet, "doh_block"+f.suffix, f.destination), "")
		}
	}
	l.declarePodAddresses()
	l.declareRefusalSets()
	l.declareChainedProxy()
	l.admitted = l.declare(newSet(l.inet, "admitted", append(slices.Clone(l.subjectKey), flowGeneration)...), "each active subject's current generation")
	l.revisions = l.declare(newSet(l.inet, "revisions", flowSource), "what is installed, for the next process to adopt")
	l.subjects = l.declare(newSet(l.inet, "subjects", chainKey), "")
	l.subjects.IsMap, l.subjects.DataType = true, nftables.TypeVerdict
}

// keyOf builds the key of a shared set: the subject's address, if the profile needs it, and the rest.
func (l *layout) keyOf(source netip.Addr, rest ...[]byte) [][]byte {
	if len(l.subjectKey) == 0 {
		return rest
	}
	return append([][]byte{source.AsSlice()}, rest...)
}

// cutSource is the reverse of keyOf.
func (l *layout) cutSource(key []byte) (source netip.Addr, rest []byte) {
	if len(l.subjectKey) == 0 {
		return netip.IPv4Unspecified(), key
	}
	return netip.AddrFrom4([4]byte(key)), key[4:]
}

func (l *layout) tables() []*nftables.Table {
	return slices.DeleteFunc([]*nftables.Table{l.inet, l.bridge, l.arp}, func(table *nftables.Table) bool { return table == nil })
}

func familyName(table *nftables.Table) string {
	return map[nftables.TableFamily]string{
		nftables.TableFamilyINet: "inet", nftables.TableFamilyBridge: "bridge", nftables.TableFamilyARP: "arp",
	}[table.Family]
}

// DeleteUnusedTables deletes the tables that an earlier process made with a feature that this one must not use.
func (t *Table) DeleteUnusedTables() error {
	b := newBatch()
	for _, table := range newLayout(Config{Scope: t.Scope}).tables() {
		inUse := slices.ContainsFunc(t.tables(), func(ours *nftables.Table) bool { return ours.Family == table.Family })
		if !inUse && t.socket.ask(listRequest(unix.NFT_MSG_GETTABLE, table), nil) == nil {
			b.DelTable(table)
		}
	}
	return t.send(b)
}

func (l *layout) toProxyPort() clause {
	return slices.Concat(isTCP, packetPort.is(be16(l.ProxyPort)...))
}

// ownPorts lists the matches for a packet to the DNS server or the proxy.
func (l *layout) ownPorts() []clause {
	return []clause{
		slices.Concat(isUDP, packetPort.is(be16(l.DNSPort)...)),
		slices.Concat(isTCP, packetPort.is(be16(l.DNSPort)...)),
		l.toProxyPort(),
	}
}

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

// fixedChains leaves out dispatch, which is written again with each overlay.
func (t *Table) fixedChains() []fixedChain {
	return slices.Concat(t.profile.chains(), t.refusalChains(), t.dropChains())
}
