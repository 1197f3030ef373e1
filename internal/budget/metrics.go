package budget

import "github.com/prometheus/client_golang/prometheus"

var (
	limitMetric    = prometheus.NewDesc("egress_memory_limit_bytes", "The memory limit that the budget is based on.", nil, nil)
	heldMetric     = prometheus.NewDesc("egress_memory_budget_bytes", "Memory that is charged to each use.", []string{"use"}, nil)
	leftMetric     = prometheus.NewDesc("egress_memory_budget_left_bytes", "Memory that each use could still take.", []string{"use"}, nil)
	refusalsMetric = prometheus.NewDesc("egress_memory_refusals_total", "Charges that were refused because they did not fit.", []string{"use"}, nil)
)

// Describe implements prometheus.Collector.
func (b *Budget) Describe(descriptions chan<- *prometheus.Desc) {
	prometheus.DescribeByCollect(b, descriptions)
}

// Collect implements prometheus.Collector.
func (b *Budget) Collect(metrics chan<- prometheus.Metric) {
	metrics <- prometheus.MustNewConstMetric(limitMetric, prometheus.GaugeValue, float64(b.limit))
	for use, account := range b.accounts {
		metrics <- prometheus.MustNewConstMetric(heldMetric, prometheus.GaugeValue, float64(account.Held()), string(use))
		metrics <- prometheus.MustNewConstMetric(leftMetric, prometheus.GaugeValue, float64(account.Left()), string(use))
		metrics <- prometheus.MustNewConstMetric(refusalsMetric, prometheus.CounterValue, float64(account.refusals.Load()), string(use))
	}
}
