// Package subjects holds the lifecycle of subjects: who exists, under which fence
// and policy, and in which order the disk and the kernel learn of a change.
//
// A request holds its subject's key lock (locks.go), works out the next
// registration, and hands it to the Enforcer (change.go). A change that may open
// something is stored before the kernel gets it. A change that closes goes to the
// kernel first, and is retried until it holds.
//
// docs/architecture.md gives the order in which locks are taken.
package subjects
