// Package model holds the daemon to its manual.
//
// A reference, written from docs/policies.md, docs/leases.md and docs/proxy.md
// and sharing no code with the product, follows a random sequence of operations.
// After each, real packets, DNS answers and the compiled evaluator must agree
// with it. One reference serves both profiles, with the proxy and without.
//
// One property is checked beside the reference: what passes in the kernel passes with
// the proxy on too, apart from the three kinds of connection that the proxy is there to stop.
//
// Where the manual leaves room, as for names that a kill may have lost, the
// reference judges twice: by what is sure and by what may be. Only where those
// differ is a probe left out.
//
// SOAK=1 runs 200 seeds in place of 4, and MODEL_SEED=N only that one. Even
// seeds run with MODE=dns+nft+proxy. A failure prints the seed and the
// operations, and -v prints how often each verdict was compared.
package model
