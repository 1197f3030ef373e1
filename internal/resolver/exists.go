package resolver

import (
	"context"

	"fastlet-egress/internal/policy"
)

// IsNXDomain reports whether the configured servers say that a name does not exist.
// It is false for a name that merely has no address, and when the lookup fails.
func (r *Resolver) IsNXDomain(ctx context.Context, name policy.Name) bool {
	answer, err := r.Resolve(ctx, addressQuery(name, false))
	return err == nil && answer.NameError()
}
