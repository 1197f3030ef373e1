package resolver

import (
	"context"
	"errors"
	"fmt"

	"fastlet-egress/internal/budget"
)

// ErrBusy means that a query was refused because its subject's quota, or the memory for lookups, is used up.
var ErrBusy = errors.New("too many lookups")

// The receive buffers of upstream sockets, which the kernel doubles. With the
// default sizes, a server could make each socket hold hundreds of kilobytes.
const (
	udpReceiveBuffer = 4 << 10
	tcpReceiveBuffer = 16 << 10
)

// newFlightQuota limits upstream queries. Each has a goroutine, a buffer, a UDP socket and a source port.
func newFlightQuota(memory *budget.Account) *budget.Quota {
	return budget.NewQuota(budget.Limits{
		Total: 8192, Guaranteed: 8, Minimum: 2,
		Account: memory, UnitCost: budget.Cost{Heap: 14 * budget.KiB, Kernel: 2*udpReceiveBuffer + 2*budget.KiB},
	})
}

// newTCPQuota limits upstream connections. Each has a goroutine, a socket and a reply of up to 64 KiB.
func newTCPQuota(memory *budget.Account) *budget.Quota {
	return budget.NewQuota(budget.Limits{
		Total: 1024, Max: 64, Guaranteed: 4, Minimum: 1,
		Account: memory, UnitCost: budget.Cost{Heap: 72 * budget.KiB, Kernel: 2*tcpReceiveBuffer + 8*budget.KiB},
	})
}

func busy(cause error) error { return fmt.Errorf("%w: %w", ErrBusy, cause) }

type subjectKey struct{}

// WithSubject makes the lookups under a context count against a subject's quotas.
// All lookups without a subject share the quotas of one.
func WithSubject(ctx context.Context, uid string) context.Context {
	return context.WithValue(ctx, subjectKey{}, uid)
}

func subjectOf(ctx context.Context) string {
	uid, _ := ctx.Value(subjectKey{}).(string)
	return uid
}
