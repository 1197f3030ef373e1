package subjects

import (
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"fastlet-egress/subjects/state"
)

func registerMetrics(registerer prometheus.Registerer, r *Registry) {
	with := promauto.With(registerer)
	// sum registers a gauge that adds up a value over the subjects in one state.
	sum := func(opts prometheus.GaugeOpts, in State, value func(*state.Subject) int) {
		with.NewGaugeFunc(opts, func() (total float64) {
			for s := range r.view().Subjects() {
				if stateOf(s) == in {
					total += float64(value(s))
				}
			}
			return total
		})
	}
	for _, in := range []State{Denying, Active, Quarantined} {
		sum(prometheus.GaugeOpts{Name: "egress_subjects", Help: "Registered subjects.", ConstLabels: prometheus.Labels{"state": string(in)}},
			in, func(*state.Subject) int { return 1 })
	}
	sum(prometheus.GaugeOpts{Name: "egress_nftables_rules_count", Help: "Rules in the policies of all active subjects."},
		Active, func(s *state.Subject) int { return s.Policy.Len() })
	sum(prometheus.GaugeOpts{Name: "egress_leases", Help: "Addresses in all lease books."}, Active, func(s *state.Subject) int {
		addresses, _ := s.Book.Size()
		return addresses
	})
	with.NewGaugeFunc(prometheus.GaugeOpts{Name: "egress_vaults_degraded", Help: "Subjects whose stored vault is not in force."},
		func() float64 { return float64(len(r.DegradedVaults())) })
	with.NewGaugeFunc(prometheus.GaugeOpts{Name: "egress_subjects_degraded", Help: "Subjects denied by default because their policy could not be read."},
		func() float64 { return float64(len(r.Degraded())) })
}
