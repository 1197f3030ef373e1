package otlp

import (
	"context"
	"maps"
	"math"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	dto "github.com/prometheus/client_model/go"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/sdk/instrumentation"
	"go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"
)

const meterName = "opensandbox/egress"

// producer turns the registry's metrics into the SDK's. The registry holds running totals, so a delta is
// the difference from the totals that the collector last accepted. A push that fails thus loses no count.
type producer struct {
	metrics       prometheus.Gatherer
	temporality   metric.TemporalitySelector
	common, table []attribute.KeyValue
	start         time.Time

	mu       sync.Mutex // guards the fields below
	deriver  deriver
	accepted map[seriesKey]reading
	offered  map[seriesKey]reading // by the push that is under way
}

type seriesKey struct {
	name       string
	attributes attribute.Distinct
}

// reading is a series' running totals at one time.
type reading struct {
	time    time.Time
	sum     float64
	buckets []uint64 // of a histogram: the count in each bucket alone
}

func newProducer(cfg Config) *producer {
	p := &producer{
		metrics: cfg.Metrics, temporality: cfg.Environment.temporality(), start: time.Now(), accepted: map[seriesKey]reading{},
		table: []attribute.KeyValue{attribute.String("family", "inet"), attribute.String("table", cfg.Table)},
	}
	for key, value := range cfg.Attributes {
		// Protobuf refuses a whole message that has invalid UTF-8.
		p.common = append(p.common, attribute.String(strings.ToValidUTF8(key, "?"), strings.ToValidUTF8(value, "?")))
	}
	p.read()
	p.confirm()
	return p
}

// Produce implements metric.Producer.
func (p *producer) Produce(context.Context) ([]metricdata.ScopeMetrics, error) {
	return []metricdata.ScopeMetrics{{Scope: instrumentation.Scope{Name: meterName}, Metrics: p.read()}}, nil
}

// confirm notes that the collector has accepted what was last produced.
func (p *producer) confirm() {
	p.mu.Lock()
	defer p.mu.Unlock()
	maps.Copy(p.accepted, p.offered)
}

func (p *producer) read() (metrics []metricdata.Metrics) {
	gathered, _ := p.metrics.Gather() // if one collector fails, the others are still pushed
	now := time.Now()

	p.mu.Lock()
	defer p.mu.Unlock()
	p.offered = map[seriesKey]reading{}
	for _, family := range append(gathered, p.deriver.derive(gathered)...) {
		in, pushed := instrumentOf(family.GetName())
		if !pushed {
			continue
		}
		if data := p.convert(in, family, now); data != nil {
			metrics = append(metrics, metricdata.Metrics{Name: in.name, Unit: in.unit, Description: family.GetHelp(), Data: data})
		}
	}
	return metrics
}

// convert returns nil if there is nothing to push.
func (p *producer) convert(in instrument, family *dto.MetricFamily, now time.Time) metricdata.Aggregation {
	switch kind := family.GetType(); {
	case kind == dto.MetricType_GAUGE && in.integer:
		return gaugeOf[int64](p, in, family, now)
	case kind == dto.MetricType_GAUGE:
		return gaugeOf[float64](p, in, family, now)
	case kind == dto.MetricType_COUNTER && in.observed:
		return sumOf[float64](p, in, family, now, p.temporality(metric.InstrumentKindObservableCounter))
	case kind == dto.MetricType_COUNTER && strings.HasSuffix(in.name, "_seconds_total"):
		return sumOf[float64](p, in, family, now, p.temporality(metric.InstrumentKindCounter))
	case kind == dto.MetricType_COUNTER:
		return sumOf[int64](p, in, family, now, p.temporality(metric.InstrumentKindCounter))
	case kind == dto.MetricType_HISTOGRAM:
		return p.histogramOf(in, family, now)
	}
	return nil
}

// attributesOf lets a series' own label win over a common attribute, as /metrics does.
func (p *producer) attributesOf(in instrument, series *dto.Metric) attribute.Set {
	all := slices.Concat(p.common, in.attributes)
	if in.ofTable {
		all = append(all, p.table...)
	}
	for _, label := range series.Label {
		all = append(all, attribute.String(label.GetName(), strings.ToValidUTF8(label.GetValue(), "?")))
	}
	return attribute.NewSet(all...)
}

// offer notes a series' totals, and returns the reading that is to be subtracted from them.
func (p *producer) offer(name string, attributes attribute.Set, totals reading, temporality metricdata.Temporality) reading {
	key := seriesKey{name, attributes.Equivalent()}
	p.offered[key] = totals
	base, known := p.accepted[key]
	switch {
	case temporality == metricdata.CumulativeTemporality || !known:
		return reading{time: p.start}
	case totals.sum < base.sum: // the counter has started again from zero
		return reading{time: base.time}
	}
	return base
}

func gaugeOf[N int64 | float64](p *producer, in instrument, family *dto.MetricFamily, now time.Time) metricdata.Aggregation {
	var gauge metricdata.Gauge[N]
	for _, series := range family.Metric {
		if value := series.GetGauge().GetValue(); !math.IsNaN(value) {
			gauge.DataPoints = append(gauge.DataPoints, metricdata.DataPoint[N]{Attributes: p.attributesOf(in, series), Time: now, Value: N(value)})
		}
	}
	if len(gauge.DataPoints) == 0 {
		return nil
	}
	return gauge
}

func sumOf[N int64 | float64](p *producer, in instrument, family *dto.MetricFamily, now time.Time, temporality metricdata.Temporality) metricdata.Sum[N] {
	sum := metricdata.Sum[N]{Temporality: temporality, IsMonotonic: true}
	for _, series := range family.Metric {
		attributes := p.attributesOf(in, series)
		totals := reading{time: now, sum: series.GetCounter().GetValue()}
		base := p.offer(in.name, attributes, totals, temporality)
		sum.DataPoints = append(sum.DataPoints, metricdata.DataPoint[N]{Attributes: attributes, StartTime: base.time, Time: now, Value: N(totals.sum - base.sum)})
	}
	return sum
}

func (p *producer) histogramOf(in instrument, family *dto.MetricFamily, now time.Time) metricdata.Histogram[float64] {
	histogram := metricdata.Histogram[float64]{Temporality: p.temporality(metric.InstrumentKindHistogram)}
	for _, series := range family.Metric {
		attributes := p.attributesOf(in, series)
		bounds, buckets := separateBuckets(series.GetHistogram(), in.lowestBound)
		totals := reading{time: now, sum: series.GetHistogram().GetSampleSum(), buckets: buckets}
		base := p.offer(in.name, attributes, totals, histogram.Temporality)
		point := metricdata.HistogramDataPoint[float64]{
			Attributes: attributes, StartTime: base.time, Time: now, Sum: totals.sum - base.sum, Bounds: bounds, BucketCounts: slices.Clone(buckets),
		}
		for i, count := range base.buckets {
			point.BucketCounts[i] -= count
		}
		for _, count := range point.BucketCounts {
			point.Count += count
		}
		histogram.DataPoints = append(histogram.DataPoints, point)
	}
	return histogram
}

// separateBuckets turns Prometheus' buckets, each of which includes those below it, into
// OTLP's, which do not. The last count is of the values above every bound.
func separateBuckets(histogram *dto.Histogram, lowestBound float64) (bounds []float64, counts []uint64) {
	var below uint64
	for _, bucket := range histogram.Bucket {
		if bucket.GetUpperBound() >= lowestBound {
			bounds = append(bounds, bucket.GetUpperBound())
			counts = append(counts, bucket.GetCumulativeCount()-below)
			below = bucket.GetCumulativeCount()
		}
	}
	return bounds, append(counts, histogram.GetSampleCount()-below)
}
