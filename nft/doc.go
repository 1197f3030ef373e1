// Package nft writes the nftables ruleset and reads what the kernel reports:
// conntrack entries, drop counters and changes made by other programs. It makes
// no decisions of its own, but renders those of package policy.
//
// We own one table in the inet family and, behind a Fastlet, companions of the same
// name in the bridge and arp families. The kernel runs every table's chains, so
// another firewall can still drop what ours accepted, but none can accept what
// ours dropped. We use only the upper 16 bits of a flow's conntrack mark.
//
// docs/architecture.md follows a packet through the chains.
package nft
