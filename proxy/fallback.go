package proxy

import (
	"errors"
	"net/netip"
	"slices"
	"time"

	"fastlet-egress/internal/policy"
)

// fallback records that another address has replaced the client's.
type fallback struct {
	names []policy.Name // the names that have both addresses
	cause error         // why the client's address could not be used
}

// dialByAddress dials the client's address. If that cannot be reached, it tries the other
// addresses of the name that led the client there, as the client would have done had its
// connect failed. Each is judged as if the client had asked for it.
func (c *conn) dialByAddress(relay policy.Relay) error {
	err := c.dial(relay, time.Now().Add(c.server.timeouts.connect))
	if r, refused := errors.AsType[*refusal](err); !refused || !r.allowed || c.ctx.Err() != nil {
		return err
	}
	names := relay.FallbackNames(c.leasedNames())
	deadline := time.Now().Add(c.server.timeouts.connect)
	others := c.commonAddresses(names, deadline)
	relayTo := func(addr netip.Addr) policy.Relay {
		relay.Destination, relay.Peer = netip.AddrPortFrom(addr, c.destination.Port()), addr
		return relay
	}
	if len(others) == 0 || c.dialAny(others, deadline, relayTo) != nil {
		return err
	}
	c.destination, c.fallback = c.relay.Destination, &fallback{names: names, cause: err}
	return nil
}

// commonAddresses returns the addresses, other than the client's, that all the names have. An
// address that only some of them have might belong to a server that the client did not mean.
func (c *conn) commonAddresses(names []policy.Name, deadline time.Time) []netip.Addr {
	var common []netip.Addr
	for i, name := range names {
		resolution, err := c.resolve(name, deadline)
		if err != nil {
			return nil
		}
		addrs := inDialOrder(resolution.Addrs, c.destination.Addr())
		if i == 0 {
			common = slices.Clone(addrs)
		}
		common = slices.DeleteFunc(common, func(addr netip.Addr) bool { return addr == c.destination.Addr() || !slices.Contains(addrs, addr) })
		if len(common) == 0 {
			break
		}
	}
	return common
}
