// Package nft is the kernel side: the ruleset's layout, transactions, conntrack,
// drop counters and drift. It decides nothing; it renders what package policy
// has decided.
//
// We own one table in the inet family and a companion of the same name in the
// bridge family, and touch no other. The kernel runs every table's chains, so
// another firewall can still drop what ours accepted, but none can accept what
// ours dropped. Of a flow's conntrack mark only the upper 16 bits are ours.
//
// docs/architecture.md follows a packet through the chains.
package nft
