package nft_test

import (
	"context"
	"net/netip"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus/testutil"

	"fastlet-egress/internal/policy"
	"fastlet-egress/nft"
	"fastlet-egress/verify/lab"
)

func (r *rig) monitor() (monitor *nft.Monitor) {
	r.t.Helper()
	r.must(r.Pod.Do(func() (err error) {
		monitor, err = r.table.Monitor()
		return err
	}))
	return monitor
}

func (r *rig) missedAny(monitor *nft.Monitor) (missed bool) {
	r.t.Helper()
	for range 2 {
		now, err := monitor.Check()
		r.must(err)
		missed = missed || now
	}
	return missed
}

func TestMonitorReportsOnlyForeignChangesToOurTables(t *testing.T) {
	r := newRig(t)
	box := r.Sandbox("a")
	monitor, changes := r.monitor(), make(chan string, 100)
	r.background(func(ctx context.Context) error { return monitor.Run(ctx, func(what string) { changes <- what }) })

	for _, foreign := range []struct{ command, report string }{
		{"insert rule inet T forward accept", "add rule to forward"},
		{"flush set inet T active", "delete elements of active"},
		{"flush chain bridge T forward", "delete rules of forward"},
		{"add table inet T { flags dormant; }", "add table"},
		{"delete table inet T", "delete"},
	} {
		// Events come in order, so a report of any of these would come first.
		r.must(r.table.Rebuild(&policy.Overlay{}, put(subject(box, only(lab.Web), 1))))
		r.commit(grant(lease(box, lab.Other, time.Hour)))
		r.Nft("add table ip " + lab.Table + "; delete table ip " + lab.Table + "; add table inet other; delete table inet other")

		r.Nft(strings.ReplaceAll(foreign.command, " T", " "+lab.Table))
		if got := receive(t, changes); !strings.HasPrefix(got, foreign.report) || !strings.HasSuffix(got, `by process "nft"`) {
			t.Errorf("%s: reported as %s", foreign.command, got)
		}
		if r.missedAny(monitor) {
			t.Errorf("%s: the check finds a transaction that is not accounted for", foreign.command)
		}
	}
}

// A start subscribes after its rebuild, and cannot tell on which side of that a transaction fell.
func TestCheckCoversTheTimeBeforeTheSubscription(t *testing.T) {
	r := newRig(t)
	for _, foreign := range []bool{false, true} {
		r.reopen()
		monitor := r.monitor()
		if foreign {
			r.Nft("insert rule inet " + lab.Table + " forward accept")
		}
		r.must(r.table.Rebuild(&policy.Overlay{}, nft.Change{}))
		if missed := r.missedAny(monitor); missed != foreign {
			t.Errorf("with a foreign transaction: %t; the check finds one: %t", foreign, missed)
		}
		r.background(func(ctx context.Context) error { return monitor.Run(ctx, func(string) {}) })
	}
}

func TestCheckFindsWhatRaisedNoEvent(t *testing.T) {
	r := newRig(t)
	monitor := r.monitor()
	stopped, stop := context.WithCancel(t.Context())
	stop()
	r.must(monitor.Run(stopped, func(string) {}))

	r.Nft("flush", "table", "inet", lab.Table)
	if !r.missedAny(monitor) {
		t.Error("the flush went unnoticed")
	}
	if r.missedAny(monitor) {
		t.Error("the flush was reported twice")
	}
}

func TestCountersSurviveRebuilds(t *testing.T) {
	r := newRig(t)
	box := r.Sandbox("a")
	overlay, state := &policy.Overlay{Deny: list(t, lab.Web2)}, put(subject(box, lab.DefaultDeny(lab.Deny(lab.Other)), 1))
	r.must(r.table.Rebuild(overlay, state))
	for round, before := range []func(){
		func() {},
		r.reopen,
		func() { r.Nft("delete", "table", "inet", lab.Table) },
	} {
		before()
		r.must(r.table.Rebuild(overlay, state))
		r.dropped(box, lab.Web, lab.Web2, lab.Web2, lab.Other, lab.Other, lab.Other)
		drops, rounds := r.drops(), uint64(round+1)
		if drops[nft.DropDefault] != rounds || drops[nft.DropDenyAlways] != 2*rounds || drops[nft.DropDenySet] != 3*rounds {
			t.Errorf("after %d rounds: %v", rounds, drops)
		}
	}
	if got, want := testutil.CollectAndCount(nft.DropCollector{Table: r.table}), len(r.drops()); got != want {
		t.Errorf("the collector has %d series for %d reasons", got, want)
	}
}

func TestSamplesHaveALimitForEachSubject(t *testing.T) {
	const limit = 3
	r := newRig(t, func(cfg *nft.Config) { cfg.SampleRate = nft.Rate{Count: limit, Period: 24 * time.Hour} })
	noisy, quiet := r.Sandbox("noisy"), r.Sandbox("quiet")
	r.commit(put(subject(noisy, lab.DefaultDeny(), 1), subject(quiet, lab.DefaultAllow(lab.Deny(lab.Other)), 2)))
	var sampler *nft.Sampler
	r.must(r.Pod.Do(func() (err error) {
		sampler, err = nft.OpenSampler()
		return err
	}))
	samples := make(chan nft.Sample, 100)
	r.background(func(ctx context.Context) error { return sampler.Run(ctx, func(s nft.Sample) { samples <- s }) })

	for range 4 * limit {
		r.dropped(noisy, lab.Web)
	}
	r.passes(quiet, lab.Web)
	r.dropped(quiet, lab.Other)

	for n := range limit + 1 {
		want := nft.Sample{Reason: nft.DropDefault, Protocol: syscall.IPPROTO_UDP, Source: addr(noisy.IP), Destination: netip.AddrPortFrom(addr(lab.Web), lab.UDPPort)}
		if n == limit {
			want.Reason, want.Source, want.Destination = nft.DropDenySet, addr(quiet.IP), netip.AddrPortFrom(addr(lab.Other), lab.UDPPort)
		}
		if got := receive(t, samples); got != want {
			t.Errorf("sample %d is %v, want %v", n, got, want)
		}
	}
}
