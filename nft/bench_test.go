package nft_test

import (
	"fmt"
	"net/netip"
	"slices"
	"testing"
	"time"

	"go4.org/netipx"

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

// BenchmarkReload is the writer's part of a reload at 250 subjects. Its longest step is how long a lease may have to wait.
func BenchmarkReload(b *testing.B) {
	list := func(count, size, revision int) policy.List {
		var builder policy.ListBuilder
		for i := range count {
			n := 11<<24 + (4*i+2*(revision%2))<<4
			from := netip.AddrFrom4([4]byte{byte(n >> 24), byte(n >> 16), byte(n >> 8), byte(n)})
			builder.Add(policy.Target{Addrs: netipx.RangeOfPrefix(netip.PrefixFrom(from, size))}, "deny", i)
		}
		return builder.List()
	}
	for _, kind := range []struct {
		name        string
		count, size int
	}{{"line", 1, 32}, {"hosts", 100_000, 32}, {"ranges", 100_000, 28}} {
		b.Run(kind.name, func(b *testing.B) {
			var longest, switching time.Duration
			step := func(do func() error) time.Duration {
				began := time.Now()
				if err := do(); err != nil {
					b.Fatal(err)
				}
				took := time.Since(began)
				longest = max(longest, took)
				return took
			}
			table := openAlone(b)
			state, lists := crowd(250, 0), []policy.List{list(kind.count, kind.size, 0), list(kind.count, kind.size, 1)}
			step(func() error { return table.Rebuild(&policy.Overlay{Deny: lists[0]}, state) })
			longest = 0
			for revision := 1; b.Loop(); revision++ {
				scan := table.Scan(&policy.Overlay{Deny: lists[revision%2]}, &policy.Overlay{}, func() {})
				step(func() (err error) {
					state.Overlay, err = table.StageScanned(scan)
					return err
				})
				for !state.Overlay.Filled() {
					step(func() error { return table.Fill(state.Overlay) })
				}
				switching += step(func() error { return table.Commit(state) })
			}
			b.ReportMetric(longest.Seconds()*1000, "ms-longest-step")
			b.ReportMetric(switching.Seconds()*1000/float64(b.N), "ms-switching/op")
		})
	}
}

// BenchmarkLife is the transactions of one subject among 250. It reports the median of each.
func BenchmarkLife(b *testing.B) {
	table, others := openAlone(b), crowd(250, 0)
	last := others.Put[249]
	others.Put = others.Put[:249]
	if err := table.Rebuild(&policy.Overlay{}, others); err != nil {
		b.Fatal(err)
	}
	denying, zoned := last, last
	denying.Policy, zoned.Zone = nil, nft.FirstZone
	times := map[string][]time.Duration{}
	commit := func(name string, change nft.Change) {
		began := time.Now()
		if err := table.Commit(change); err != nil {
			b.Fatal(err)
		}
		times[name] = append(times[name], time.Since(began))
	}
	for b.Loop() {
		for name, active := range map[string]nft.Subject{"activate": last, "activate-in-a-zone": zoned} {
			commit("bind", put(denying))
			commit(name, put(active))
			commit("remove", nft.Change{Remove: []string{last.UID}})
		}
	}
	for name, each := range times {
		slices.Sort(each)
		b.ReportMetric(float64(each[len(each)/2].Microseconds()), "µs-"+name)
	}
}

// openAlone opens a table in a namespace that has no devices, with the daemon's default quota of flows.
func openAlone(b *testing.B) (table *nft.Table) {
	err := isolate.New(b).Do(func() (err error) {
		table, err = nft.Open(nft.Config{SlotInterface: lab.Bridge, DNSPort: 15353, ProxyPort: 15354, MaxFlows: 16384})
		return err
	})
	if err != nil {
		b.Fatal(err)
	}
	b.Cleanup(table.Close)
	return table
}
