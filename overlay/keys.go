package overlay

import (
	"maps"
	"path"
	"slices"
	"strings"

	"fastlet-egress/internal/policy"
)

// The keys with a fixed name.
const (
	KeyDeny            = "deny.always"
	KeyAllow           = "allow.always"
	KeyPortCap         = "reachable.ports.cap"
	KeyLeasable        = "leasable.cidrs"
	KeyDropEstablished = "drop.established"
	KeyKeepLeases      = "keep.leases"
	KeyDenyAction      = "deny.action"
	KeyLogSkip         = "log_skip.always"
	KeyFlowLog         = "flow.log"
	KeyAuditDeny       = policy.AuditPrefix + KeyDeny
	KeyAuditPortCap    = policy.AuditPrefix + KeyPortCap
)

type keyKind int

const (
	unknownKey keyKind = iota
	denyKey
	feedKey
	allowKey
	portCapKey
	leasableKey
	switchKey // holds one of two words
	logSkipKey
	configKey
)

// IsKey reports whether a file of this name has a meaning in a revision.
func IsKey(name string) bool { return kindOf(name) != unknownKey }

// IsAudit reports whether a known key is one whose rules are reported and never enforced.
func IsAudit(key string) bool { return strings.HasPrefix(key, policy.AuditPrefix) }

// kindOf gives an audit key the kind of the key that it stands in for, so that both are read alike.
func kindOf(key string) keyKind {
	key = plainKey(key)
	switch key {
	case KeyDeny, KeyAuditDeny:
		return denyKey
	case KeyAllow:
		return allowKey
	case KeyPortCap, KeyAuditPortCap:
		return portCapKey
	case KeyLeasable:
		return leasableKey
	case KeyDropEstablished, KeyKeepLeases, KeyDenyAction, KeyFlowLog:
		return switchKey
	case KeyLogSkip:
		return logSkipKey
	}
	switch {
	case !isConfigMapKey(key) || isLeftover(key):
		return unknownKey
	case strings.HasPrefix(key, KeyDeny+"."), strings.HasPrefix(key, KeyAuditDeny+"."):
		return feedKey
	case configID(key) != "":
		return configKey
	}
	return unknownKey
}

// configID returns the id in "config.<id>.json", or "".
func configID(key string) string {
	rest, hasPrefix := strings.CutPrefix(key, "config.")
	id, hasSuffix := strings.CutSuffix(rest, ".json")
	if !hasPrefix || !hasSuffix {
		return ""
	}
	return id
}

// isConfigMapKey holds folders to the names that Kubernetes allows, which also
// makes every known key safe to print.
func isConfigMapKey(key string) bool {
	const allowed = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_."
	return key != "" && len(key) <= 253 && strings.Trim(key, allowed) == ""
}

// isLeftover recognises what editors, patch and package managers leave beside a file.
func isLeftover(key string) bool {
	switch strings.ToLower(path.Ext(key)) {
	case ".swp", ".swo", ".swx", ".bak", ".backup", ".old", ".orig", ".rej", ".save", ".tmp", ".temp", ".part",
		".dpkg-old", ".dpkg-new", ".dpkg-dist", ".rpmnew", ".rpmsave":
		return true
	}
	return strings.HasSuffix(key, "~") || strings.HasSuffix(key, "#")
}

// ignoredKeys has a warning for each key that is not read.
func (f Files) ignoredKeys() []Problem {
	var warnings []Problem
	for _, key := range slices.Sorted(maps.Keys(f)) {
		if IsKey(key) {
			continue
		}
		warning := Problem{File: key, Cause: "ignored: not a known key (" + knownKeys + ")"}
		if !isConfigMapKey(key) {
			warning = Problem{File: policy.Quote(key), Cause: `ignored: a key has only letters, digits, "-", "_" and "."`}
		}
		if isLeftover(key) {
			warning.Cause = "ignored: named like a backup or a temporary file"
		}
		warnings = append(warnings, warning)
	}
	return warnings
}

const knownKeys = KeyDeny + ", " + KeyDeny + ".*, " + KeyAllow + ", " + KeyPortCap + ", " + KeyLeasable + ", " +
	KeyDropEstablished + ", " + KeyKeepLeases + ", " + KeyDenyAction + ", " + KeyLogSkip + ", " + KeyFlowLog + ", " +
	KeyAuditDeny + ", " + KeyAuditDeny + ".*, " + KeyAuditPortCap + ", config.<id>.json"
