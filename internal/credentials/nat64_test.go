package credentials

import (
	"net/netip"
	"testing"

	"fastlet-egress/internal/policy"
)

func TestNAT64HidesNoLinkLocalResolver(t *testing.T) {
	var x Exchanger
	x.cfg.Pod = func() *policy.Pod { return nil }
	for address, allowed := range map[string]bool{"[64:ff9b:1::192.0.2.1]:443": true, "[64:ff9b:1::169.254.7.7]:443": false, "[64:ff9b::169.254.7.7]:443": false} {
		if err := x.checkAddress(netip.MustParseAddrPort(address)); (err == nil) != allowed {
			t.Errorf("%s: %v", address, err)
		}
	}
}
