package nft

import (
	"errors"
	"fmt"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"
)

// A probe adds to a batch something that the kernel accepts only if it has a certain
// part. The batch is never committed. The writer is for a regular chain of an inet table.
type probe func(chainWriter)

func ruleProbe(parts ...clause) probe { return func(w chainWriter) { w.add("", parts...) } }

func chainProbe(family nftables.TableFamily, kind nftables.ChainType, hook *nftables.ChainHook) probe {
	return func(w chainWriter) {
		table := w.batch.AddTable(&nftables.Table{Family: family, Name: w.chain.Table.Name})
		chain := baseChain(table, string(kind), hook, priorityFilter, nil)
		chain.Type = kind
		w.batch.AddChain(chain.Chain)
	}
}

// requirements are the parts without which no policy can be enforced. All need the first.
var requirements = []struct {
	name, needs string
	probe       probe
}{
	{"nftables for the inet family", "nf_tables, CONFIG_NF_TABLES and CONFIG_NF_TABLES_INET", func(chainWriter) {}},
	{"conntrack with marks", "nft_ct, CONFIG_NFT_CT and CONFIG_NF_CONNTRACK_MARK", ruleProbe(setGeneration(1))},
	{"NAT chains", "nft_chain_nat, CONFIG_NFT_NAT", chainProbe(nftables.TableFamilyINet, nftables.ChainTypeNAT, nftables.ChainHookOutput)},
	{"redirects", "nft_redir, CONFIG_NFT_REDIR", ruleProbe(redirectTo(1))},
}

var featureProbes = map[Feature]probe{
	FeatureARP:       chainProbe(nftables.TableFamilyARP, nftables.ChainTypeFilter, hookARPInput),
	FeatureBridge:    chainProbe(nftables.TableFamilyBridge, nftables.ChainTypeFilter, nftables.ChainHookForward),
	FeatureConnlimit: ruleProbe(clause{&expr.Connlimit{Count: 1}}),
	FeatureCounter:   ruleProbe(clause{&expr.Counter{}}),
	FeatureFIB:       ruleProbe(destinationType(unix.RTN_LOCAL)),
	FeatureLimit:     ruleProbe(clause{refusalRate.within()}),
	FeatureLog:       ruleProbe(logSample("probe")),
	FeatureMangle:    ruleProbe(isTCP, undoDNAT(ipv4)),
	FeatureNumgen:    ruleProbe(nextTurn(1).is(0, 0, 0, 0)),
	FeatureObjref: func(w chainWriter) {
		w.batch.AddObj(&nftables.CounterObj{Table: w.chain.Table, Name: "probe"})
		w.add("", countIn("probe"))
	},
	FeatureReject: ruleProbe(isTCP, sendReset),
	FeatureSocket: ruleProbe(hasListener),
	FeatureZones:  ruleProbe(intoZone(ownZone)),
}

// Probe asks the kernel what it supports, as "nft --check" does: it changes no
// ruleset, though the kernel may load modules. It returns the optional features that
// the kernel lacks, and does not try the skipped ones. The error names each required
// part that is missing, with its module and configuration option.
func Probe(skipped ...Feature) (missing []Feature, err error) {
	s, err := dial()
	if err != nil {
		return nil, lacking(requirements[0].name, requirements[0].needs, err)
	}
	defer s.close()
	wanted := slices.DeleteFunc(Features(), func(f Feature) bool { return slices.Contains(skipped, f) })

	// The kernel takes some milliseconds to discard a batch, so the usual case needs only one.
	var all []probe
	for _, required := range requirements {
		all = append(all, required.probe)
	}
	for _, f := range wanted {
		all = append(all, featureProbes[f])
	}
	if try(s, all...) == nil {
		return nil, probeConntrackNetlink(s)
	}

	var errs []error
	for i, required := range requirements {
		if err := try(s, required.probe); err != nil && i == 0 {
			return nil, lacking(required.name, required.needs, err)
		} else if err != nil {
			errs = append(errs, lacking(required.name, required.needs, err))
		}
	}
	missing = slices.DeleteFunc(wanted, func(f Feature) bool { return try(s, featureProbes[f]) == nil })
	return missing, errors.Join(append(errs, probeConntrackNetlink(s))...)
}

func lacking(name, needs string, cause error) error {
	if errors.Is(cause, unix.EPERM) {
		return fmt.Errorf("nftables needs the NET_ADMIN capability in this network namespace: %w", cause)
	}
	return fmt.Errorf("this kernel lacks %s (module %s): %w", name, needs, cause)
}

func probeConntrackNetlink(s *socket) error {
	const getStatistics = 5 // IPCTNL_MSG_CT_GET_STATS
	if err := s.ask(request(unix.NFNL_SUBSYS_CTNETLINK, getStatistics, unix.AF_UNSPEC), nil); err != nil {
		return lacking("conntrack's netlink interface", "nf_conntrack_netlink, CONFIG_NF_CT_NETLINK", err)
	}
	return nil
}

func try(s *socket, probes ...probe) error {
	b := newBatch()
	w := b.rulesOf(b.AddTable(&nftables.Table{Family: nftables.TableFamilyINet, Name: "opensandbox-probe"}), "probe")
	b.AddChain(w.chain)
	for _, add := range probes {
		add(w)
	}
	return b.dryRun(s)
}

// dryRun sends the batch without its end marker, so the kernel checks it and then discards it.
func (b *batch) dryRun(s *socket) error {
	if err := b.Flush(); err != nil {
		return err
	}
	b.messages = b.messages[:len(b.messages)-1]
	last := len(b.messages) - 1
	b.finish(last)
	first, err := s.send(b.messages...)
	if err != nil {
		return err
	}
	return b.outcome(s, first, last)
}
