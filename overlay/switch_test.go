package overlay

import "testing"

func TestSwitches(t *testing.T) {
	switches := func(pairs ...string) [3]bool {
		revision, _ := mustParse(t, pairs...)
		return [3]bool{revision.Overlay.DropEstablished, revision.Overlay.KeepLeases, revision.Overlay.Reject}
	}
	same(t, "missing or empty", switches(KeyDenyAction, "# not yet\n"), [3]bool{})
	same(t, "off", switches(KeyDenyAction, "drop", KeyKeepLeases, "false"), [3]bool{})
	same(t, "keep.leases", switches(KeyKeepLeases, "true\n"), [3]bool{false, true, false})
	same(t, "deny.action", switches(KeyDenyAction, " Reject # fail fast\r\n"), [3]bool{false, false, true})

	for cause, files := range map[string]Files{
		`deny.action:1: "true": want reject or drop`: filesOf(KeyDenyAction, "true"),
		`keep.leases:1: "yes": want true or false`:   filesOf(KeyKeepLeases, "yes"),
		"deny.action:2: the file holds one value":    filesOf(KeyDenyAction, "drop\nreject"),
		"an earlier ConfigMap has this key too":      filesOf(KeyDenyAction, "drop", KeyDenyAction+"@a/b", "reject"),
	} {
		_, report := Parse(files)
		mentions(t, report.Err(), cause)
	}
}

func TestLeaseDigestFollowsThreeKeys(t *testing.T) {
	base, _ := mustParse(t, KeyDeny, "a.test")
	same(t, "with no other key", base.Overlay.LeaseDigest, base.Overlay.Digest)
	for key, edit := range map[string]struct {
		content string
		changes bool
	}{
		KeyDeny: {"b.test", true}, KeyDeny + "@a/b": {"b.test", true}, KeyAllow: {"b.test", true}, KeyPortCap: {"443", true},
		feed: {"b.test", false}, KeyLeasable: {"10.0.0.0/8", false}, KeyDropEstablished: {"true", false},
		KeyKeepLeases: {"true", false}, KeyDenyAction: {"reject", false},
	} {
		edited, _ := mustParse(t, KeyDeny, "a.test", key, edit.content)
		same(t, key+" changes the lease digest", edited.Overlay.LeaseDigest != base.Overlay.LeaseDigest, edit.changes)
		same(t, key+" changes the digest", edited.Overlay.Digest != base.Overlay.Digest, true)
	}
}
