package main

import (
	"cmp"
	"math"
	"os"
	"runtime/debug"

	"github.com/KimMachineGun/automemlimit/memlimit"
	"github.com/prometheus/client_golang/prometheus"

	"fastlet-egress/internal/budget"
)

// openBudget takes MEMORY_LIMIT, or the container's limit, or else the machine's memory.
func (d *daemon) openBudget() {
	limit, err := memlimit.ApplyFallback(memlimit.FromCgroup, memlimit.FromSystem)()
	if err != nil {
		limit = math.MaxInt32
	}
	setHeapLimit := func(heap budget.Bytes) { debug.SetMemoryLimit(int64(heap)) }
	if debug.SetMemoryLimit(-1) != math.MaxInt64 {
		setHeapLimit = nil // GOMEMLIMIT is set
	}
	if os.Getenv("GOGC") == "" {
		budget.TuneCollector()
	}
	d.memory = budget.New(cmp.Or(d.MemoryLimit, budget.Bytes(limit)), setHeapLimit)

	usage := prometheus.NewGaugeFunc(prometheus.GaugeOpts{Name: "egress_memory_usage_bytes", Help: "The working set of the process's cgroup, or NaN if it cannot be read."}, func() float64 {
		if usage, err := budget.CgroupUsage(os.DirFS("/")); err == nil {
			return float64(usage)
		}
		return math.NaN()
	})
	d.metrics.MustRegister(d.memory, usage)
}
