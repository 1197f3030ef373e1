package main

import (
	"os"

	"github.com/prometheus/client_golang/prometheus"

	"fastlet-egress/internal/cpu"
)

// openPacer reads the container's CPU limit.
func (d *daemon) openPacer() {
	d.pacer = cpu.NewPacer(cpu.ReadLimit(os.DirFS("/")))
	d.metrics.MustRegister(prometheus.NewGaugeFunc(prometheus.GaugeOpts{
		Name: "egress_cpu_noisy_subjects", Help: "Subjects past their guaranteed part of the CPU limit, which wait while the process is near that limit.",
	}, func() float64 { return float64(d.pacer.Noisy()) }))
}
