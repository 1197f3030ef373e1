// Package subjects knows who exists and under which policy. It owns the
// lifecycle, the fences and the order of commits, and alone changes the rules.
//
// Three rules hold throughout:
//
//   - One writer. A single goroutine commits whatever has queued up as one
//     transaction (writer.go). Readers take an immutable view and never wait.
//   - Kernel first. A change shows in the view only once the kernel has it.
//   - A change that may open something is stored before the kernel gets it; one
//     that closes goes to the kernel first, and is retried until it holds.
//
// The files, by who calls them:
//
//	the Fastlet     bind.go, lifecycle.go, policies.go, transfer.go
//	the operator    reload.go, quarantine.go, status.go, drops.go, dials.go
//	dns and proxy   lookups.go
//	the start       adopt.go, sidecar.go
//	Run             flows.go, renewal.go, repair.go, ports.go, survey.go,
//	                blocked_names.go, housekeeping.go
//
// A request holds its subject (locks.go), works out a step (change.go) and hands
// it to the writer, which publishes the next view (view.go).
package subjects
