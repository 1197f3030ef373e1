package nft

import "github.com/prometheus/client_golang/prometheus"

var blockedPackets = prometheus.NewDesc("egress_blocked_packets_total", "Packets that the kernel dropped.", []string{"reason"}, nil)

// DropCollector exports a table's drop counters, which it reads when it is scraped.
type DropCollector struct{ Table *Table }

// Describe implements prometheus.Collector.
func (DropCollector) Describe(descriptions chan<- *prometheus.Desc) { descriptions <- blockedPackets }

// Collect implements prometheus.Collector.
func (c DropCollector) Collect(metrics chan<- prometheus.Metric) {
	drops, err := c.Table.Drops()
	if err != nil {
		metrics <- prometheus.NewInvalidMetric(blockedPackets, err)
	}
	for reason, packets := range drops {
		metrics <- prometheus.MustNewConstMetric(blockedPackets, prometheus.CounterValue, float64(packets), string(reason))
	}
}
