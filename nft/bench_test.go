package nft_test

import (
	"fmt"
	"net/netip"
	"testing"
	"time"

	"fastlet-egress/internal/policy"
	"fastlet-egress/nft"
	"fastlet-egress/verify/isolate"
	"fastlet-egress/verify/lab"
)

// BenchmarkStart is the kernel's part of a restart, at 100 leases a subject.
func BenchmarkStart(b *testing.B) {
	for _, subjects := range []int{100, 250, 1000, 2500} {
		b.Run(fmt.Sprint(subjects), func(b *testing.B) {
			must := func(err error) {
				if err != nil {
					b.Fatal(err)
				}
			}
			namespace, state := isolate.New(b), crowd(subjects, 100)
			var reading time.Duration
			start := func() {
				var table *nft.Table
				must(namespace.Do(func() (err error) {
					table, err = nft.Open(nft.Config{SlotInterface: lab.Bridge, DNSPort: 15353, ProxyPort: 15354, MaxFlows: 4096})
					return err
				}))
				defer table.Close()
				began := time.Now()
				_, err := table.Read()
				reading += time.Since(began)
				must(err)
				must(table.Rebuild(&policy.Overlay{}, state))
			}
			start()
			for b.Loop() {
				start()
			}
			b.ReportMetric(float64(reading.Milliseconds())/float64(b.N), "ms-reading/op")
		})
	}
}

// crowd is subjects without devices, and their leases.
func crowd(subjects, leasesEach int) (state nft.Change) {
	for n := range subjects {
		source := netip.AddrFrom4([4]byte{172, 31, byte(n >> 8), byte(n)})
		state.Put = append(state.Put, nft.Subject{
			UID: fmt.Sprint("crowd", n), Addr: source, Device: fmt.Sprint("x", n), Policy: policy.MustParse(only(lab.Web2)), Generation: nft.Generation(n + 10),
		})
		for i := range leasesEach {
			key := policy.LeaseKey{Kind: policy.OpenAll, Addr: nth(i)}
			state.Grant = append(state.Grant, nft.LeaseElement{Source: source, LeaseKey: key, Until: time.Now().Add(time.Hour)})
		}
	}
	return state
}
