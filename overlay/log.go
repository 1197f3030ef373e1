package overlay

import (
	"fmt"
	"slices"

	"go.uber.org/zap"
)

// maxLoggedWarnings keeps a revision with many faulty feeds from filling the log.
const maxLoggedWarnings = 50

// announce logs a revision that is now in force. OpenSandbox's scripts grep for these texts.
// Call describe first, so that whoever has seen a line finds the metrics and the health up to date.
func (r *Reloader) announce(inForce loaded) {
	revision, report := inForce.Revision, inForce.report
	logFile := func(kind string, file FileReport) {
		r.log.Info(fmt.Sprintf("loaded %d %s rule(s) from %s", file.Entries(), kind, r.source.Locate(file.Key)))
	}
	logFile("always-deny", report.File(KeyDeny))
	for _, file := range report.Files {
		if IsAudit(file.Key) {
			logFile("audit", file)
		} else if file.Feed || file.Key != KeyDeny && kindOf(file.Key) == denyKey {
			logFile("always-deny", file)
		}
	}
	logFile("always-allow", report.File(KeyAllow))
	for _, file := range report.Files {
		if file.Key != KeyAllow && kindOf(file.Key) == allowKey {
			logFile("always-allow", file)
		}
	}
	if ports := revision.Overlay.PortCap; len(ports) > 0 {
		r.log.Info("loaded port floor from "+r.source.Locate(KeyPortCap), zap.Stringer("ports", ports))
	} else {
		r.log.Info("no port floor in " + r.source.Locate(KeyPortCap))
	}
	// Ignored keys have had their warning from noteIgnoredKeys.
	r.logWarnings(slices.DeleteFunc(report.Warnings, func(p Problem) bool { return !IsKey(p.File) }))
	r.log.Info("operator rules loaded", zap.String("digest", revision.Overlay.Digest),
		zap.Int("leasable", revision.Overlay.Leasable.Len()), zap.Bool("dropEstablished", revision.Overlay.DropEstablished),
		zap.Bool("keepLeases", revision.Overlay.KeepLeases), zap.Bool("reject", revision.Overlay.Reject), zap.Int("configs", len(revision.Configs)),
		zap.String("auditDigest", revision.Overlay.AuditDigest), zap.Bool("flowLog", revision.FlowLog))
}

// noteIgnoredKeys warns once of each unknown key, even when nothing else has changed:
// a misspelt key causes no reload, yet its author expects one.
func (r *Reloader) noteIgnoredKeys(files Files) {
	ignored := files.ignoredKeys()
	r.logWarnings(slices.DeleteFunc(slices.Clone(ignored), func(p Problem) bool { return slices.Contains(r.ignored, p) }))
	r.ignored = ignored
}

func (r *Reloader) logWarnings(warnings []Problem) {
	for i, warning := range warnings {
		if i == maxLoggedWarnings {
			r.log.Warn(fmt.Sprintf("operator rules: %d more warnings", len(warnings)-i))
			return
		}
		r.log.Warn("operator rules: " + warning.String())
	}
}
