// Package vault holds the daemon to the credential vault's promise, under random
// bindings and requests: a secret arrives only where a binding of the sending sandbox
// matches and the origin has proved its name, and it shows nowhere else.
//
// SOAK=1 runs 100 seeds in place of 4, and VAULT_SEED=N only that one. A failure
// prints the seed and the steps, and -v prints what became of the requests.
package vault
