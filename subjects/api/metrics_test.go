package api

import (
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"github.com/prometheus/client_golang/prometheus/testutil"
)

func TestAttributesBecomeLabels(t *testing.T) {
	metrics := prometheus.NewRegistry()
	promauto.With(metrics).NewCounterVec(prometheus.CounterOpts{Name: "drops", Help: "Drops."}, []string{"reason"}).WithLabelValues("own").Inc()
	gatherer := labelled(metrics, map[string]string{"k8s.pod": `a"b`, "reason": "theirs", "le": "1"})
	const want = "# HELP drops Drops.\n# TYPE drops counter\n" + `drops{reason="own",k8s_pod="a\"b"} 1` + "\n"
	for range 2 { // a scrape must not change what the next one sees
		if err := testutil.GatherAndCompare(gatherer, strings.NewReader(want)); err != nil {
			t.Fatal(err)
		}
	}
}
