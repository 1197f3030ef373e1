package overlay

import (
	"bytes"
	"fmt"
	"runtime"
	"testing"
)

func BenchmarkParse(b *testing.B) {
	var ranges, names bytes.Buffer
	for i := range uint32(100_000) {
		scattered := i * 2654435761
		fmt.Fprintf(&ranges, "%d.%d.%d.0/24\n", byte(scattered>>24), byte(scattered>>16), byte(scattered>>8))
		fmt.Fprintf(&names, "0.0.0.0 host%d.example.test\n", i)
	}
	files := Files{KeyDeny: ranges.Bytes(), feed: names.Bytes()}
	b.SetBytes(int64(ranges.Len() + names.Len()))
	b.ReportAllocs()
	for b.Loop() {
		_, report := Parse(files)
		must(b, report.Err())
	}
}

func liveHeap() float64 {
	runtime.GC()
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return float64(stats.HeapAlloc)
}

// BenchmarkMillionEntries reports the heap that a parsed list keeps.
func BenchmarkMillionEntries(b *testing.B) {
	for _, list := range []struct {
		name string
		line func(i uint32) string
	}{
		{"addresses", func(i uint32) string { return fmt.Sprintf("11.%d.%d.%d", byte(i>>15), byte(i>>7), byte(i<<1)) }},
		{"names", func(i uint32) string { return fmt.Sprintf("host%d.example.test", i) }},
		{"adblock", func(i uint32) string { return fmt.Sprintf("||host%d.example.test^", i) }},
	} {
		b.Run(list.name, func(b *testing.B) {
			var text bytes.Buffer
			for i := range uint32(1_000_000) {
				fmt.Fprintln(&text, list.line(i))
			}
			for b.Loop() {
				before := liveHeap()
				rules, report := Parse(Files{feed: text.Bytes()})
				must(b, report.Err())
				b.ReportMetric((liveHeap()-before)/(1<<20), "MiB")
				runtime.KeepAlive(rules)
			}
			runtime.KeepAlive(&text)
		})
	}
}
