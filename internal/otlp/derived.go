package otlp

import (
	"slices"

	dto "github.com/prometheus/client_model/go"
	"github.com/prometheus/procfs"
)

// The keys in openSandboxNames of the metrics that /metrics does not have in OpenSandbox's form.
const (
	processMemory       = "process memory"
	processCPU          = "process CPU"
	systemMemory        = "system memory"
	systemCPU           = "system CPU"
	enforcementState    = "enforcement state"
	consecutiveFailures = "consecutive failures"
	drifts              = "drifts"
	failedRestores      = "failed restores"
)

// The values of egress.nftables.enforcement.state.
const (
	stateUnknown = iota
	stateDrifted
	stateConfirmed
)

// deriver works out those metrics from the registry's, and from /proc.
type deriver struct {
	busy, total float64 // the node's CPU seconds at the last call

	hasEnforced       bool
	failuresWhenSound float64 // the failed rebuilds when the kernel was last seen to enforce the rules
}

// families is what a registry has gathered.
type families []*dto.MetricFamily

// value returns a counter or a gauge: the series that has these label values. It is zero if there is none.
func (f families) value(name string, labelValues ...string) float64 {
	at := slices.IndexFunc(f, func(family *dto.MetricFamily) bool { return family.GetName() == name })
	if at < 0 {
		return 0
	}
	for _, series := range f[at].Metric {
		if slices.EqualFunc(series.Label, labelValues, func(label *dto.LabelPair, want string) bool { return label.GetValue() == want }) {
			return series.GetCounter().GetValue() + series.GetGauge().GetValue()
		}
	}
	return 0
}

func gauge(name, help string, value float64) *dto.MetricFamily {
	return &dto.MetricFamily{Name: &name, Help: &help, Type: dto.MetricType_GAUGE.Enum(), Metric: []*dto.Metric{{Gauge: &dto.Gauge{Value: &value}}}}
}

func counter(name, help string, value float64) *dto.MetricFamily {
	return &dto.MetricFamily{Name: &name, Help: &help, Type: dto.MetricType_COUNTER.Enum(), Metric: []*dto.Metric{{Counter: &dto.Counter{Value: &value}}}}
}

func (d *deriver) derive(gathered families) families {
	process := families{
		gauge(processMemory, "The working set of the container's cgroup.", gathered.value("egress_memory_usage_bytes")),
		counter(processCPU, "CPU time of the process.", gathered.value("process_cpu_seconds_total")),
	}
	return slices.Concat(process, d.enforcement(gathered), d.node())
}

func (d *deriver) enforcement(gathered families) families {
	failures := gathered.value("egress_nftables_updates_failed_total", "reset")
	state := stateUnknown
	switch {
	case gathered.value("egress_enforcing") == 1:
		state = stateConfirmed
		d.hasEnforced, d.failuresWhenSound = true, failures
	case d.hasEnforced || failures > 0:
		state = stateDrifted
	}
	return families{
		gauge(enforcementState, "0 while starting, 1 while the kernel's tables are in doubt, 2 while they are known to hold.", float64(state)),
		gauge(consecutiveFailures, "Failed rebuilds since the tables were last seen to hold.", failures-d.failuresWhenSound),
		counter(drifts, "Changes that something else made to the tables.", gathered.value("egress_nftables_drift_total")),
		counter(failedRestores, "Rebuilds of the tables that failed.", failures),
	}
}

// node leaves out what it cannot read.
func (d *deriver) node() (found families) {
	proc, err := procfs.NewDefaultFS()
	if err != nil {
		return nil
	}
	if memory, err := proc.Meminfo(); err == nil && memory.MemTotalBytes != nil && memory.MemAvailableBytes != nil {
		found = append(found, gauge(systemMemory, "Memory in use on the node.", float64(*memory.MemTotalBytes-*memory.MemAvailableBytes)))
	}
	stat, err := proc.Stat()
	if err != nil {
		return found
	}
	cpu := stat.CPUTotal
	busy := cpu.User + cpu.Nice + cpu.System + cpu.IRQ + cpu.SoftIRQ + cpu.Steal
	total := busy + cpu.Idle + cpu.Iowait
	if total > d.total {
		utilization := min(1, max(0, (busy-d.busy)/(total-d.total))) // the kernel's count of iowait can go back
		found = append(found, gauge(systemCPU, "The busy part of the node's CPU time since the last push.", utilization))
		d.busy, d.total = busy, total
	}
	return found
}
