package policy

// Overlay is one revision of the operator's rules. The zero value has none.
type Overlay struct {
	Deny     List  // deny.always and its feeds
	Allow    List  // allow.always
	Leasable List  // internal ranges that an allowed name may open
	PortCap  Ports // the reachable TCP ports; empty means no cap

	// DropEstablished makes every change judge open flows again.
	DropEstablished bool

	// Digest identifies the content: equal rules files give equal digests.
	Digest string

	// LeaseDigest changes with the keys whose edit drops every lease: deny.always,
	// allow.always and reachable.ports.cap. It equals Digest if there are no other keys.
	LeaseDigest string

	// KeepLeases keeps the leases that are still allowed even when LeaseDigest changes.
	KeepLeases bool

	// Reject answers what is denied with a reset, an ICMP error or a 403, in place of silence.
	Reject bool

	// Audit is this overlay as it would be with the audit keys enforced, or nil if they hold nothing.
	Audit *Overlay

	// AuditDigest identifies the audit keys, which Digest leaves out. It is empty if Audit is nil.
	AuditDigest string
}
