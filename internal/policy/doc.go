// Package policy decides what is allowed. It holds the immutable values that
// every enforcement point shares: names, targets, the operator's Overlay, a
// subject's Policy in any dialect, and the Evaluator that combines them into a
// Verdict.
//
// DNS and the proxy ask the Evaluator, and the kernel rules are rendered from
// the same values, so they cannot disagree. Nothing here does I/O.
package policy
