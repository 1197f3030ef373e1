package main

import (
	"fmt"
	"os"
	"strings"
	"time"

	"fastlet-egress/internal/budget"
	"fastlet-egress/nft"
	"fastlet-egress/overlay/kube"
	"fastlet-egress/subjects/api/inspect"
	"fastlet-egress/subjects/state"
)

// These thresholds are those of the shipped alerts.
const (
	caExpiryWarning      = 30 * 24 * time.Hour
	memoryWarningPercent = 90
)

var processStart = time.Now()

// statusReport is a status while the daemon's parts fill it in.
type statusReport struct{ inspect.Status }

func (s *statusReport) problemf(format string, args ...any) {
	s.Problems = append(s.Problems, oneLine(fmt.Sprintf(format, args...)))
}

func (s *statusReport) warnf(format string, args ...any) {
	s.Warnings = append(s.Warnings, oneLine(fmt.Sprintf(format, args...)))
}

// oneLine joins the lines of several errors, and cuts what a feed full of bad lines would make long.
func oneLine(text string) string {
	const longest = 2000
	if len(text) > longest {
		text = strings.ToValidUTF8(text[:longest], "") + "..."
	}
	return strings.ReplaceAll(text, "\n", "; ")
}

// status answers "egress status", but for the numbers of subjects.
func (d *daemon) status() inspect.Status {
	s := &statusReport{inspect.Status{
		Version: version, Profile: string(d.Profile), Mode: string(d.Mode), Started: processStart.UTC().Truncate(time.Second), Problems: []string{},
	}}
	d.describeKernel(s)
	d.describeRules(s)
	d.describeDegraded(s)
	d.describeResolvers(s)
	d.describeMemory(s)
	d.describeCA(s)
	return s.Status
}

func (d *daemon) describeKernel(s *statusReport) {
	if err := d.enforcer.Status().Require(state.Ready); err != nil {
		s.problemf("not ready: %v", err)
	}
	s.KernelFeatures = map[string]bool{}
	for _, feature := range nft.Features() {
		s.KernelFeatures[string(feature)] = d.table.Has(feature)
	}
}

func (d *daemon) describeRules(s *statusReport) {
	health := d.reloader.Health()
	s.RulesRevision = inspect.RulesRevision{Digest: health.Digest, ConfigsDigest: health.ConfigsDigest, AuditDigest: health.AuditDigest, FlowLog: health.FlowLog}
	if health.ReloadError != nil {
		s.ReloadError = oneLine(health.ReloadError.Error())
		s.problemf("the published rules are not in force: %v", health.ReloadError)
	}
	if health.Unsaved {
		s.problemf("the rules in force cannot be stored, so a restart has none to fall back on")
	}
	if watch, watches := d.reloader.Source().(*kube.Source); watches {
		for _, fault := range watch.Faults() {
			s.problemf("%v", fault)
		}
	}
}

func (d *daemon) describeDegraded(s *statusReport) {
	const listed = 5
	if uids := d.registry.Degraded(); len(uids) > 0 {
		s.problemf("the stored policy cannot be read for %d of the sandboxes, such as %q", len(uids), uids[:min(len(uids), listed)])
	}
	if uids := d.registry.DegradedVaults(); len(uids) > 0 {
		s.problemf("the stored vault is not in force for %d of the sandboxes, such as %q", len(uids), uids[:min(len(uids), listed)])
	}
}

func (d *daemon) describeResolvers(s *statusReport) {
	if silent, all := d.resolver.Silent(); all {
		s.problemf("no resolver answered its last probe: %v", silent)
	} else if len(silent) > 0 {
		s.warnf("some resolvers did not answer their last probe: %v", silent)
	}
}

func (d *daemon) describeMemory(s *statusReport) {
	s.Memory = inspect.Memory{Limit: d.memory.Limit(), Budget: map[budget.Use]inspect.MemoryAccount{}}
	for _, use := range budget.Uses() {
		account := d.memory.Account(use)
		held, left := account.Held(), account.Left()
		s.Memory.Budget[use] = inspect.MemoryAccount{Held: held, Left: left}
		// History is meant to fill its account, and then makes way for newer history.
		if use != budget.Events && held*100 > (held+left)*memoryWarningPercent {
			s.warnf("only %s of the memory budget is left for %s", left, use)
		}
	}
	usage, err := budget.CgroupUsage(os.DirFS("/"))
	if err != nil {
		return
	}
	s.Memory.Usage = usage
	if usage*100 > s.Memory.Limit*memoryWarningPercent {
		s.warnf("the container uses %s, and its limit is %s", usage, s.Memory.Limit)
	}
}

func (d *daemon) describeCA(s *statusReport) {
	if !d.Intercept {
		return
	}
	ca := d.authority.ca
	if ca != nil {
		s.CA = &inspect.CA{Fingerprint: ca.Fingerprint(), Expires: ca.NotAfter().UTC()}
	}
	if err := d.authority.check(); err != nil {
		s.problemf("no HTTPS connection can be decrypted: %v", err)
	} else if ca != nil && time.Until(ca.NotAfter()) < caExpiryWarning {
		s.warnf("the CA expires on %s", ca.NotAfter().UTC().Format(time.DateOnly))
	}
}
