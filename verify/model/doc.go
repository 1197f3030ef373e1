// Package model holds the daemon to its manual.
//
// A reference, written from docs/policies.md, docs/leases.md and docs/proxy.md
// and sharing no code with the product, follows a random sequence of operations.
// After each, real packets, DNS answers and the compiled evaluator must agree
// with it. One reference serves both profiles, with the proxy and without.
//
// Where the manual leaves room, as for names that a kill may have lost, the
// reference judges twice: by what is sure and by what may be. Only where those
// differ is a probe left out.
package model
